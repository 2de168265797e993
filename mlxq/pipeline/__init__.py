"""The stages of a conversion or an evaluation, in order."""

__all__: list[str] = []
