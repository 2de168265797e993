"""The file of `--statistics`: what earlier runs learned of a source, for later ones to reuse."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from mlxq.formats.tensor_files import STATISTICS_KEY
from mlxq.formats.text import check_version, parse_json
from mlxq.output.files import write_whole
from mlxq.runtime import OutputError, Progress, SourceError
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.tensor.disk_batches import DiskBatches
from mlxq.tensor.dtypes import raw_bytes

VERSION = 1

Entry = dict[str, np.ndarray]


def _leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """As `tree_flatten`, but with one batch in memory at a time."""
    if isinstance(tree, list | tuple | DiskBatches):
        for number, branch in enumerate(tree):
            yield from _leaves(branch, f"{prefix}.{number}")
    else:
        yield from tree_flatten(tree, prefix)


def digest(tree: Any) -> str:
    """Of arrays and plain values, in any nesting."""
    hashed = hashlib.sha256()
    for name, value in _leaves([tree]):
        if isinstance(value, mx.array | np.ndarray):
            hashed.update(repr((name, value.shape, str(value.dtype))).encode())
            hashed.update((raw_bytes(value) if isinstance(value, mx.array) else value).tobytes())
        else:
            hashed.update(repr((name, value)).encode())
    return hashed.hexdigest()


class Notebook:
    """One that keeps nothing."""

    keeps = False

    def check_calibration(self, given: object) -> None:
        """`given` is what was read of the user's files."""

    def check_source(self, source: Callable[[], str]) -> None:
        """`source` gives a digest of the model. This comes before any `recall`."""

    def recall(self, kind: str, basis: Any, learn: Callable[[], Entry], together: bool) -> Entry:
        """What `learn` gives, which depends on nothing but the source and the `basis`.

        `together` says that all the ranks ask.
        """
        return learn()


FORGETFUL = Notebook()


class NotebookFile(Notebook):
    """Only the leader has the file."""

    keeps = True

    def __init__(self, path: Path, progress: Progress, ranks: Ranks) -> None:
        self._path, self._progress, self._ranks = path, progress, ranks
        self._facts: dict[str, Any] = {"version": VERSION}
        self._arrays: Entry = {}
        if ranks.leads and path.exists():
            self._read()

    def _read(self) -> None:
        remedy = "; delete it, or name another file"
        try:
            with safe_open(self._path, "np") as file:
                facts = parse_json((file.metadata() or {}).get(STATISTICS_KEY, "null"), self._path)
                if not isinstance(facts, dict):
                    raise SourceError(f"{self._path} holds no statistics; name another file")
                check_version(facts, VERSION, self._path)
                self._arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        except (SafetensorError, OSError, TypeError) as error:
            cause = f"is damaged or holds no statistics ({error})"
            raise SourceError(f"{self._path} {cause}{remedy}") from None
        if facts.pop("checksum", None) != self._checksum(facts):
            raise SourceError(f"{self._path} is damaged (its checksum is wrong){remedy}")
        self._facts = facts

    def _checksum(self, facts: dict[str, Any]) -> str:
        return digest([sorted(facts.items()), sorted(self._arrays.items())])

    def _write(self) -> None:
        facts = self._facts | {"checksum": self._checksum(self._facts)}
        try:
            with suppress(OSError):  # The write then names the cause.
                self._path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._path, save(self._arrays, {STATISTICS_KEY: json.dumps(facts)}))
        except OutputError as error:
            if not self._path.exists():
                raise
            self._progress.warn(f"The statistics are not added to: {error}.")

    def check_calibration(self, given: object) -> None:
        if self._facts.setdefault("calibration", own := digest(given)) != own:
            raise SourceError(
                f"{self._path} was made with other calibration text; give the same --calibration "
                "as then, or name another file"
            )

    def check_source(self, source: Callable[[], str]) -> None:
        if not self._ranks.leads:
            return
        if self._facts.setdefault("source", own := source()) != own:
            raise SourceError(f"{self._path} was made from another source; name another file")
        if not self._path.exists():
            self._write()

    def _shared(self, entry: Entry, ranks: Ranks) -> Entry:
        if ranks.size == 1:
            return entry
        return load(ranks.gather_bytes(np.frombuffer(save(entry), np.uint8))[0].tobytes())

    def recall(self, kind: str, basis: Any, learn: Callable[[], Entry], together: bool) -> Entry:
        prefix = f"{kind}/{digest(basis)[:16]}/"
        known = {k.removeprefix(prefix): x for k, x in self._arrays.items() if k.startswith(prefix)}
        if known := self._shared(known, self._ranks if together else ALONE):
            self._progress.note(f"Reusing the {kind} in {self._path.name}.")
            return known
        entry = {name: np.ascontiguousarray(array) for name, array in learn().items()}
        if self._ranks.leads:
            self._arrays |= {prefix + name: array for name, array in entry.items()}
            self._write()
        return entry
