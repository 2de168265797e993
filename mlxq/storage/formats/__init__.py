"""Readers that turn files into lazy tensors, records and settings."""

__all__: list[str] = []
