"""Code that only MLX's CPU build needs."""

__all__: list[str] = []
