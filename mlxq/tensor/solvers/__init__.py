"""Weight, scheme and statistics in; a QuantizedTensor out."""

__all__: list[str] = []
