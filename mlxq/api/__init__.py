"""The public functions: their arguments, their documentation, and one call into the pipeline."""

__all__: list[str] = []
