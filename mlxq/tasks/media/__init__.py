"""Pictures and sounds: the user's files, and built-in ones that are made in code."""

__all__: list[str] = []
