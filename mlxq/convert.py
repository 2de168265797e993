"""`python -m mlxq.convert`, the same as `mlxq convert`."""

from mlxq.cli.main import program

__all__: list[str] = []

if __name__ == "__main__":
    program("convert")
