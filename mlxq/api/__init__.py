"""The public functions: the stages in order."""

__all__: list[str] = []
