"""Readers: from files to lazy tensors, records and settings."""

__all__: list[str] = []
