"""What a layer sees: ranges and second moments."""

__all__: list[str] = []
