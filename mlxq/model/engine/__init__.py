"""Running any module with one layer in memory."""

__all__: list[str] = []
