"""Distillation: tuning a quantized model's scales, biases and norms to match its source."""

__all__: list[str] = []
