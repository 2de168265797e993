"""What a quantized model lost."""

__all__: list[str] = []
