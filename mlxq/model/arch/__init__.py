"""Building a module tree from a config, using mlx-lm and mlx-vlm."""

__all__: list[str] = []
