"""Measuring the quality that a quantized model has lost."""

__all__: list[str] = []
