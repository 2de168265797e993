"""Reading and writing files: source formats, checkpoint output and Hub downloads."""

__all__: list[str] = []
