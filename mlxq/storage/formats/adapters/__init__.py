"""LoRA and DoRA adapters from mlx-lm and PEFT, merged into tensors as they are read."""

__all__: list[str] = []
