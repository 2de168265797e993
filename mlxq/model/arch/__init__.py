"""From a config to a module tree, through mlx-lm and mlx-vlm."""

__all__: list[str] = []
