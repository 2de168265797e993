"""Publishing checkpoints on the Hub, with figures from a proper evaluation."""

__all__: list[str] = []
