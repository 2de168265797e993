"""`python -m mlxq`, the same as `mlxq`."""

import sys

from mlxq.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
