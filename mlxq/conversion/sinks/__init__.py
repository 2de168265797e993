"""Where quantized layers go: into memory, or into the shards of a checkpoint."""

__all__: list[str] = []
