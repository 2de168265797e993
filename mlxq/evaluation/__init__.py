"""`mlxq evaluate` and `mlxq inspect`: scoring checkpoints and listing their contents."""

__all__: list[str] = []
