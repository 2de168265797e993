"""`python -m mlxq.upload`, the same as `mlxq upload`."""

import sys

from mlxq.cli.main import main

__all__: list[str] = []

if __name__ == "__main__":
    sys.exit(main(["upload", *sys.argv[1:]]))
