"""The stages of a conversion. The toolkit also uses calibrate, allocate and quantize."""

__all__: list[str] = []
