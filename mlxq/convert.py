"""`python -m mlxq.convert`, the same as `mlxq convert`."""

import sys

from mlxq.cli.main import main

__all__: list[str] = []

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
