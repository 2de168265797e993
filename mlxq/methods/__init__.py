"""The quantization methods, their table, and the driver that runs them."""

__all__: list[str] = []
