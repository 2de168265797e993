"""Model cards that mlxq and people both write in."""

__all__: list[str] = []
