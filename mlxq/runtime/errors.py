"""Expected failures. Each message names the cause and, where there is one, the remedy."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from mlxq.runtime.wording import cause_text


class MlxqError(Exception):
    """The base class of every expected failure."""


class OptionError(MlxqError, ValueError):
    """A setting is invalid, or contradicts another."""


class QuantizationError(MlxqError, ValueError):
    """A tensor or layer cannot be quantized as asked."""


class SourceError(MlxqError):
    """A model or another input file is missing, damaged or unsupported."""


class OutputError(MlxqError):
    """The output cannot be written."""


class HubError(MlxqError):
    """The Hugging Face Hub refused a request or could not be reached."""


class RankError(MlxqError):
    """Another rank of a shared job died, or was given a different job."""


class DeviceError(MlxqError):
    """macOS interrupted the GPU. The model and the settings are not at fault."""


class MlxqWarning(UserWarning):
    """The work continued, but not exactly as requested, or with a poor result."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out, which MLX reports as a RuntimeError."""
    says_so = re.search("malloc|bad_alloc|insufficient memory|out ?of ?memory", str(error), re.I)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(says_so))


def is_gpu_interruption(error: BaseException) -> bool:
    """Whether macOS stopped the GPU. MLX raises that error from the next evaluation."""
    says_so = "Command buffer execution failed" in str(error)
    return isinstance(error, RuntimeError) and says_so and not is_out_of_memory(error)


def is_disk_full(error: BaseException) -> bool:
    """Whether a write failed because of a full volume, a quota or a file size limit."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_machine_failure(error: BaseException) -> bool:
    """Whether the error comes from the machine, and so says nothing about the model."""
    return is_out_of_memory(error) or is_gpu_interruption(error) or is_disk_full(error)


@contextmanager
def blaming(kind: type[MlxqError], what: str) -> Iterator[None]:
    """Convert any exception from an architecture's own code into an error of type `kind`.

    Failures of the machine are re-raised unchanged, because the model is not at fault.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, MlxqError | OSError) or is_machine_failure(error):
            raise
        raise kind(f"{what} ({type(error).__name__}: {cause_text(error)})") from error
