"""Tools for programs: loading, saving, in-memory quantization, QAT, pruning and fusion."""

__all__: list[str] = []
