"""`python -m mlxq`, the same as `mlxq`."""

from mlxq.cli.main import program

if __name__ == "__main__":
    program()
