"""Writing shards, staged folders, the journal and mlxq's other files."""

__all__: list[str] = []
