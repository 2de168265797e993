"""Argument parsing and printing."""

__all__: list[str] = []
