"""GGUF files as sources."""

__all__: list[str] = []
