"""The processes that share a job. This is the only module that uses `mx.distributed`."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from mlxq.runtime.errors import RankError
from mlxq.runtime.streams import evaluated

Item = TypeVar("Item")


@dataclass(frozen=True)
class Ranks:
    """One process of a job. All ranks must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @classmethod
    def launched(cls) -> "Ranks":
        """Join the ranks that `mlx.launch` started. Without the launcher, return a single rank."""
        if not {"MLX_RANK", "OMPI_COMM_WORLD_SIZE"} & os.environ.keys():
            return cls()
        try:
            group = mx.distributed.init()
        except RuntimeError as error:
            raise RankError(f"cannot reach the other ranks: {error}") from None
        return cls(group.rank(), group.size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> list[Item]:
        return list(items[self.rank :: self.size])

    def _collective(self, operation: Callable[..., mx.array], x: mx.array) -> mx.array:
        mx.eval(x)
        try:
            return evaluated(operation(x, stream=mx.cpu))
        except RuntimeError as error:
            raise RankError(f"rank {self.rank} stops because another rank died ({error})") from None

    def total(self, x: mx.array) -> mx.array:
        return x if self.size == 1 else self._collective(mx.distributed.all_sum, x)

    def gather_bytes(self, data: np.ndarray) -> list[np.ndarray]:
        """Gather each rank's uint8 vector, of any length."""
        if self.size == 1:
            return [data]
        sizes = self._collective(mx.distributed.all_gather, mx.array([len(data)], mx.int64))
        lengths = sizes.tolist()
        padded = np.pad(data, (0, 1024 + -max(lengths) % 1024 + max(lengths) - len(data)))
        joined = self._collective(mx.distributed.all_gather, mx.array(padded.reshape(-1, 1024)))
        parts = np.asarray(joined).reshape(self.size, -1)
        return [part[:length] for part, length in zip(parts, lengths, strict=True)]

    def gather_rows(self, x: mx.array) -> mx.array:
        """Gather all the ranks' rows, in rank order. A rank may have none."""
        if self.size == 1:
            return x
        data = np.array(evaluated(mx.contiguous(x).view(mx.uint8))).reshape(-1)
        rows = np.concatenate(self.gather_bytes(data)).reshape(-1, x.shape[-1] * x.itemsize)
        return evaluated(mx.array(rows).view(x.dtype))

    def gather(self, value: Any) -> list[Any]:
        """Gather a JSON-serialisable value from each rank."""
        parts = self.gather_bytes(np.frombuffer(json.dumps(value).encode(), np.uint8))
        return [json.loads(part.tobytes()) for part in parts]

    def from_leader(self, value: Any) -> Any:
        return self.gather(value if self.leads else None)[0]


ALONE = Ranks()
