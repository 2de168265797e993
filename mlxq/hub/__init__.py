"""Download, model card and upload."""

__all__: list[str] = []
