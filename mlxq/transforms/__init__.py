"""Changes to a float model's structure."""

__all__: list[str] = []
