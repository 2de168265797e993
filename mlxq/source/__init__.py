"""Opening a source model: its headers first, then the bound model, then its checks."""

__all__: list[str] = []
