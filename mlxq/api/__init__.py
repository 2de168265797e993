"""The public functions. Each documents its arguments and calls into another package."""

__all__: list[str] = []
