"""Schemes, quantized and lazy tensors, bit packing and error metrics."""

__all__: list[str] = []
