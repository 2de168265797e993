"""Errors, streams, CPU-only linear algebra, ranks and progress."""

__all__: list[str] = []
