"""Training that knows of quantization."""

__all__: list[str] = []
