"""LoRA and DoRA adapters of mlx-lm and of PEFT, merged into tensors as those are read."""

__all__: list[str] = []
