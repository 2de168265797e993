"""Errors, progress and message formatting. Importing this package does not load MLX."""

from mlxq.runtime.errors import (
    DeviceError,
    HubError,
    MlxqError,
    OptionError,
    OutputError,
    QuantizationError,
    RankError,
    SourceError,
    blaming,
    is_machine_failure,
    is_out_of_memory,
)
from mlxq.runtime.progress import Progress, Silence
from mlxq.runtime.wording import cause_text, choices, one_line, size_text, some_of

__all__: list[str] = []
