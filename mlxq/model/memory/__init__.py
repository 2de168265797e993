"""The memory that a model needs at a length of context, and what a Mac has to give."""

__all__: list[str] = []
