"""Statistics of a layer's inputs or weights: ranges and second moments."""

__all__: list[str] = []
