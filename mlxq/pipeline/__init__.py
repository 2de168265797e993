"""The stages that every quantization goes through, and the jobs that choose their arguments.

`run.py` has the stages in order, each from a file of its name. `conversion.py`, `loading.py` and
`in_memory.py` call it for `convert_model`, `load` and `quantize_model`.
"""

__all__: list[str] = []
