"""`mlxq convert`. Start at `convert.py`, which shows every step in order."""

__all__: list[str] = []
