"""Any other mlx-vlm model, such as an image encoder. It can only be rounded to nearest."""

from pathlib import Path

from mlxq.model.arch.opening import Opened
from mlxq.model.arch.origin import Origin
from mlxq.tasks.task import Task

_USAGE = """\
from mlx_vlm.utils import get_model_path, load_model

MODEL = ""
model = load_model(get_model_path(MODEL))"""


class Other(Task):
    precedence = 99
    usage = _USAGE
    command = "inspect"

    @classmethod
    def claim(cls, origin: Origin) -> Task | None:
        return cls(origin, origin.mlx_vlm) if origin.mlx_vlm else None

    def open_as_user(self, folder: Path) -> Opened:
        """Open nothing more, because `load_model` is the only loader that these models share."""
        return Opened([])


TASK = Other
