"""`--statistics FILE`: a cache of what calibration computes, for later runs on the same source."""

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

from mlxq.calibration.disk_batches import DiskBatches
from mlxq.runtime import OutputError, Progress, SourceError
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.storage.formats.tensor_files import STATISTICS_KEY
from mlxq.storage.formats.text import check_version, parse_json
from mlxq.storage.output.files import write_whole
from mlxq.tensor.dtypes import raw_bytes

VERSION = 1
# One cached result, as named arrays.
Entry = dict[str, np.ndarray]


def _leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Like `tree_flatten`, but with only one batch in memory at a time."""
    if isinstance(tree, list | tuple | DiskBatches):
        for number, branch in enumerate(tree):
            yield from _leaves(branch, f"{prefix}.{number}")
    else:
        yield from tree_flatten(tree, prefix)


def digest(tree: Any) -> str:
    """Return the SHA-256 of arrays and plain values, in any nesting."""
    hashed = hashlib.sha256()
    for name, value in _leaves([tree]):
        if isinstance(value, mx.array | np.ndarray):
            content = raw_bytes(value) if isinstance(value, mx.array) else value
            hashed.update(repr((name, value.shape, str(value.dtype))).encode())
            hashed.update(content.tobytes())
        else:
            hashed.update(repr((name, value)).encode())
    return hashed.hexdigest()


class StatisticsCache:
    """The cache interface. This base class stores nothing."""

    is_persistent = False

    def check_calibration(self, given: object) -> None:
        """Refuse a cache that was filled from different calibration data."""

    def check_source(self, source_digest: Callable[[], str]) -> None:
        """Refuse a cache that was filled from another model. This comes before any lookup."""

    def get_or_compute(
        self, kind: str, inputs: Any, compute: Callable[[], Entry], all_ranks: bool
    ) -> Entry:
        """Return the result of `compute`, from the cache if it is there.

        Args:
            kind: The result's name, in the file and in messages.
            inputs: Everything that the result depends on, apart from the source.
            all_ranks: Every rank makes this call, and not just the leader.
        """
        return compute()


NO_CACHE = StatisticsCache()


class StatisticsFile(StatisticsCache):
    """A cache in a safetensors file. With several ranks, only the leader has the file."""

    is_persistent = True

    def __init__(self, path: Path, progress: Progress, ranks: Ranks) -> None:
        self._path = path
        self._progress = progress
        self._ranks = ranks
        self._header: dict[str, Any] = {"version": VERSION}
        self._arrays: Entry = {}
        if ranks.leads and path.exists():
            self._read()

    def _read(self) -> None:
        remedy = "delete it, or name another file"
        try:
            with safe_open(self._path, "np") as file:
                metadata = file.metadata() or {}
                header = parse_json(metadata.get(STATISTICS_KEY, "null"), self._path)
                if not isinstance(header, dict):
                    raise SourceError(f"{self._path} holds no statistics; name another file")
                check_version(header, VERSION, self._path)
                self._arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        except (SafetensorError, OSError, TypeError) as error:
            cause = f"is damaged or holds no statistics ({error})"
            raise SourceError(f"{self._path} {cause}; {remedy}") from None
        checksum = header.pop("checksum", None)
        if checksum != self._checksum(header):
            raise SourceError(f"{self._path} is damaged (its checksum is wrong); {remedy}")
        self._header = header

    def _checksum(self, header: dict[str, Any]) -> str:
        return digest([sorted(header.items()), sorted(self._arrays.items())])

    def _write(self) -> None:
        header = self._header | {"checksum": self._checksum(self._header)}
        try:
            with suppress(OSError):  # If this fails, the write below reports the cause.
                self._path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._path, save(self._arrays, {STATISTICS_KEY: json.dumps(header)}))
        except OutputError as error:
            if not self._path.exists():
                raise
            self._progress.warn(f"The statistics file is not updated: {error}.")

    def _agrees(self, key: str, value: str) -> bool:
        """Record the value in a new file, or compare it with that of an old one."""
        return self._header.setdefault(key, value) == value

    def check_calibration(self, given: object) -> None:
        if not self._agrees("calibration", digest(given)):
            raise SourceError(
                f"{self._path} was made with other calibration text; give the same --calibration "
                "as before, or name another file"
            )

    def check_source(self, source_digest: Callable[[], str]) -> None:
        if not self._ranks.leads:
            return
        if not self._agrees("source", source_digest()):
            raise SourceError(f"{self._path} was made from another source; name another file")
        if not self._path.exists():
            self._write()

    def _lookup(self, prefix: str, ranks: Ranks) -> Entry:
        """Return the leader's arrays whose names have this prefix."""
        names = [name for name in self._arrays if name.startswith(prefix)]
        entry = {name.removeprefix(prefix): self._arrays[name] for name in names}
        if ranks.size == 1:
            return entry
        leaders, *_ = ranks.gather_bytes(np.frombuffer(save(entry), np.uint8))
        return load(leaders.tobytes())

    def get_or_compute(
        self, kind: str, inputs: Any, compute: Callable[[], Entry], all_ranks: bool
    ) -> Entry:
        prefix = f"{kind}/{digest(inputs)[:16]}/"
        if cached := self._lookup(prefix, self._ranks if all_ranks else ALONE):
            self._progress.note(f"Reusing the {kind} in {self._path.name}.")
            return cached
        entry = {name: np.ascontiguousarray(array) for name, array in compute().items()}
        if self._ranks.leads:
            self._arrays |= {prefix + name: array for name, array in entry.items()}
            self._write()
        return entry
