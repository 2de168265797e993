"""Writers: shards, staging, the journal, and the other files that mlxq leaves."""

__all__: list[str] = []
