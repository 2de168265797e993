"""What the kinds of model that read text share."""

__all__: list[str] = []
