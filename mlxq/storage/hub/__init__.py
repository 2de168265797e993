"""Downloading and streaming files from the Hugging Face Hub."""

__all__: list[str] = []
