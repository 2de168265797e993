"""Deciding whether two runs are the same job, for resuming and for sharing among ranks."""

import hashlib
from dataclasses import dataclass

import mlx.core as mx

from mlxq.conversion.report import Settings
from mlxq.plan.plan import Plan
from mlxq.quality.report import library_versions
from mlxq.runtime import RankError
from mlxq.runtime.ranks import Ranks
from mlxq.source.binding import BoundModel

_SAMPLED_TENSORS = 16


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


@dataclass(frozen=True)
class JobIdentity:
    """Everything that a checkpoint's tensors depend on, apart from their plan.

    Attributes:
        calibration_data: The contents of the user's calibration files.
        sharing_ranks: The number of ranks if the tensors depend on it, and 1 otherwise.
    """

    opened: BoundModel
    settings: Settings
    calibration_data: object
    sharing_ranks: int

    def of(self, plan: Plan) -> dict[str, str]:
        """Return a digest of each part, keyed by the name that messages use for it."""
        identity = {"number of ranks": str(self.sharing_ranks)} if self.sharing_ranks > 1 else {}
        plans = (plan, plan.draft) if plan.draft else (plan,)
        return identity | {
            "source": _digest(self.opened.fingerprint()),
            "settings": _digest((self.settings.with_file_names(plan), *plans)),
            "calibration text": _digest(self.calibration_data),
            "library versions": _digest((library_versions(), mx.default_device())),
        }

    def as_released(self, plan: Plan) -> dict[str, str]:
        """Return the digests that mlxq 0.1.0 wrote. It identified a Hub source by its commit."""
        source = self.opened.source
        if not source.folder.commit:
            return self.of(plan)
        by_commit = f"{source.folder.commit} {source.weight_files}"
        fingerprint = self.opened.fingerprint().replace(source.fingerprint(), by_commit)
        return self.of(plan) | {"source": _digest(fingerprint)}

    def check_ranks_agree(self, plan: Plan, ranks: Ranks) -> None:
        """Raise RankError if another rank was given another job."""
        if ranks.size == 1:
            return
        # A few values from a few tensors distinguish two sources of the same shape.
        tensors = [tensor for tensor in self.opened.model.tensors.values() if tensor.size]
        sampled = tensors[:: max(1, len(tensors) // _SAMPLED_TENSORS)]
        values = [tensor.open()(0, 1)[0, :16].tolist() for tensor in sampled]
        ours = self.of(plan)
        ours |= {"source": _digest(values), "library versions": library_versions().get("mlxq", "")}
        for rank, theirs in enumerate(ranks.gather(ours)):
            for key, value in ours.items():
                if theirs.get(key) != value:
                    raise RankError(f"ranks {ranks.rank} and {rank} differ in their {key}")
