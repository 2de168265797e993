"""What happens to every layer."""

__all__: list[str] = []
