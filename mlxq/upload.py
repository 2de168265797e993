"""`python -m mlxq.upload`, the same as `mlxq upload`."""

from mlxq.cli.main import program

__all__: list[str] = []

if __name__ == "__main__":
    program("upload")
