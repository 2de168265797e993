"""Predicting a model's memory use at a context length, and the memory that Macs have."""

__all__: list[str] = []
