"""Writing the model card of a checkpoint."""

__all__: list[str] = []
