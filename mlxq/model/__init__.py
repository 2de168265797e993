"""Building a model from its config, running it with one layer in memory, and sizing it."""

__all__: list[str] = []
