"""`python -m mlxq.evaluate`, the same as `mlxq evaluate`."""

from mlxq.cli.main import program

__all__: list[str] = []

if __name__ == "__main__":
    program("evaluate")
