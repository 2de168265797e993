"""Reading the header of a safetensors file that is not downloaded."""

import json
from dataclasses import dataclass
from typing import Any

from mlxq.runtime import SourceError, size_text
from mlxq.storage.formats.hollow_files import METADATA
from mlxq.storage.formats.tensor_files import Entry
from mlxq.storage.hub.ranges import ByteRange, RemoteFiles

# Most headers are shorter than this, and so take a single request.
_FIRST_READ_BYTES = 100_000
# The limit of the safetensors format.
_MOST_BYTES = 100_000_000


@dataclass(frozen=True)
class RemoteHeader:
    """A header as it is stored, and its tensors in the order of their offsets in the file."""

    stored: dict[str, Any]
    entries: dict[str, Entry]

    @property
    def metadata(self) -> dict[str, str]:
        return self.stored.get(METADATA) or {}


def _parse(text: bytearray, file_size: int) -> RemoteHeader:
    stored = json.loads(text)
    tensors = {name: described for name, described in stored.items() if name != METADATA}
    entries = {}
    offset = body = 8 + len(text)
    for name, described in sorted(tensors.items(), key=lambda item: item[1]["data_offsets"]):
        entry = entries[name] = Entry(described["dtype"], tuple(described["shape"]), offset=offset)
        offset += entry.nbytes
        if described["data_offsets"] != [entry.offset - body, offset - body]:
            raise ValueError(f"the offsets of {name} do not fit its shape")
    if offset != file_size:
        raise ValueError(f"its header describes {offset} bytes, and it has {file_size}")
    return RemoteHeader(stored, entries)


def read_remote_header(remote: RemoteFiles, name: str, size: int, repo_id: str) -> RemoteHeader:
    data = remote.read(ByteRange(name, 0, min(size, _FIRST_READ_BYTES)))
    end = 8 + int.from_bytes(data[:8], "little")
    try:
        if end > min(size, _MOST_BYTES):
            raise ValueError(f"its header would take {size_text(end)}")
        if end > len(data):
            data += remote.read(ByteRange(name, len(data), end))
        return _parse(data[8:end], size)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise SourceError(
            f"{name} in {repo_id} is truncated or not a safetensors file ({error})"
        ) from None
