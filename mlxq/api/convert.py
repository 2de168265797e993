"""`convert_model`."""

from collections.abc import Sequence
from typing import Any, Unpack, overload

from mlxq.api.keywords import ConvertKeywords
from mlxq.conversion.convert import convert
from mlxq.conversion.options import OPTIONS
from mlxq.quality.report import Report
from mlxq.runtime import Progress
from mlxq.runtime.arguments import PathLike, checked_arguments
from mlxq.runtime.long_work import long_work
from mlxq.runtime.ranks import ALONE, Ranks


@overload
def convert_model(
    source: PathLike,
    output: PathLike | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    *,
    progress: Progress | None = None,
    distributed: bool = False,
    **options: Unpack[ConvertKeywords],
) -> Report: ...


@overload
def convert_model(
    source: PathLike,
    output: PathLike | None = None,
    bits: Sequence[int | str] = ...,
    group_size: int | None = None,
    *,
    progress: Progress | None = None,
    distributed: bool = False,
    **options: Unpack[ConvertKeywords],
) -> list[Report]: ...


@checked_arguments
@long_work()
def convert_model(
    source: PathLike,
    output: PathLike | None = None,
    bits: int | Sequence[int | str] | None = None,
    group_size: int | None = None,
    *,
    progress: Progress | None = None,
    distributed: bool = False,
    **options: Unpack[ConvertKeywords],
) -> Report | list[Report]:
    """Write a quantized MLX checkpoint of a Hub model or a folder.

    Args:
        source: A Hub id, a Hub URL, a folder or a weights file.
        output: The folder to create. By default `./NAME-4bit`.
        bits: 2, 3, 4 (the default), 5, 6 or 8, or 16 for floats. A list gives a family, with one
            folder such as `NAME-3bit` for each entry inside `output`. Its entries may also be sizes
            such as `"5.5bpw"` and modes such as `"mxfp4"`. Those that are finished already with the
            same settings are kept.
        group_size: 32, 64 (the default) or 128.
        progress: Receives the stages, notes and warnings.
        distributed: Share the work with the other ranks that `mlx.launch` started, all of which
            must make the same call. Without it, this process works alone.
        options: The flags of `mlxq convert` as keywords, which `help(convert_model)` lists below.
            `layers` is `--layer`, and takes `{"lm_head": 8}` or `["mlp=6:32"]`. `calibration` also
            takes a list of strings or chats.

    Returns:
        The report, or a list of them for a list of `bits`.

    Raises:
        OptionError: An option is invalid, or contradicts another.
        SourceError: The model or another input is missing, damaged or unsupported.
        QuantizationError: The result would be wrong, and so is not written.
        OutputError: The output exists, or cannot be written.
        HubError: A download or the upload failed, or was refused.

    Example:
        >>> report = convert_model("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
        >>> report.bits_per_weight, report.check["kl"]  # doctest: +SKIP
    """
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    given["group_size"] = group_size
    ranks = Ranks.launched() if distributed else ALONE
    reports = convert(source, output, bits, given, ranks, progress or Progress())
    return reports if isinstance(bits, Sequence) else reports[0]


if convert_model.__doc__:
    convert_model.__doc__ += "\n    Options:\n" + "".join(
        f"        {name}: {option.help}\n" for name, option in OPTIONS.items()
    )
