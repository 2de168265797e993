"""One file for each kind of model."""

__all__: list[str] = []
