"""Functions on a module tree."""

__all__: list[str] = []
