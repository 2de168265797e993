"""Type-check the Python examples of the docs, and the types that callers get back.

python -m scripts.check_example_types
"""

import re
import sys
import tempfile
from pathlib import Path

from mypy import api

_ROOT = Path(__file__).parents[1]
_EXAMPLE = re.compile(r"^```python\n(.*?)```", re.DOTALL | re.MULTILINE)
_RETURN_TYPES = """
from typing import assert_type

import mlxq
import mlxq.nn as nn


class Net(nn.Module): ...


assert_type(nn.quantize(Net()), Net)
assert_type(nn.dequantize([Net()]), list[Net])
assert_type(nn.load_weights(Net(), "folder"), Net)
assert_type(nn.MaybeQuantized(Net()), nn.MaybeQuantized[Net])
assert_type(mlxq.quantize_model(Net()), Net)
assert_type(mlxq.load("folder", Net())[0], Net)
"""
# Unlike the project's own settings, these read MLX's annotations, as a user's checker does.
_SETTINGS = "[mypy]\nfollow_imports = silent\nignore_missing_imports = true\n"
_SETTINGS += "check_untyped_defs = true\n[mypy-transformers.*,huggingface_hub.*,matplotlib.*]\n"
_SETTINGS += "follow_imports = skip\n"


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "mypy.ini").write_text(_SETTINGS)
        (folder / "return_types.py").write_text(_RETURN_TYPES)
        for page in [_ROOT / "README.md", *(_ROOT / "docs").glob("*.md")]:
            if examples := _EXAMPLE.findall(page.read_text()):
                code = "\n".join(['SOURCE = "source"', *examples])
                (folder / f"{page.stem.lower()}_examples.py").write_text(code)
        cache = _ROOT / ".mypy_cache" / "examples"
        output, errors, status = api.run(
            ["--config-file", str(folder / "mypy.ini"), "--cache-dir", str(cache), name]
        )
    print(output + errors, end="")
    return status


if __name__ == "__main__":
    sys.exit(main())
