"""Solvers, which turn a weight, a scheme and statistics into a QuantizedTensor."""

__all__: list[str] = []
