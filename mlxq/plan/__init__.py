"""Planning which scheme each layer gets."""

__all__: list[str] = []
