"""Giving the stock loaders a folder whose path they would take for a pattern."""

import glob
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def is_glob_pattern(folder: Path) -> bool:
    """Whether the path has `[`, `*` or `?`. The loaders find shards by `glob`, without escaping."""
    return glob.escape(str(folder)) != str(folder)


@contextmanager
def loadable_path(folder: Path) -> Iterator[Path]:
    """Give the folder, or a link to it if the loaders would not find its shards."""
    if not is_glob_pattern(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        link = Path(name, "model")
        link.symlink_to(folder.absolute())
        yield link
