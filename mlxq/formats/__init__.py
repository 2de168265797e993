"""Readers of model files, and the checkpoint writer."""

__all__: list[str] = []
