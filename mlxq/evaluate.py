"""`python -m mlxq.evaluate`, the same as `mlxq evaluate`."""

import sys

from mlxq.cli.main import main

__all__: list[str] = []

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
