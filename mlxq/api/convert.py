"""`convert_model`."""

from collections.abc import Sequence
from typing import Any, Unpack, overload

from mlxq.api.keywords import ConvertKeywords
from mlxq.conversion.convert import convert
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
    bits: Sequence[int] = ...,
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
    bits: int | Sequence[int] | None = None,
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
        bits: 2, 3, 4 (the default), 5, 6 or 8, or 16 for floats. A list gives a checkpoint for
            each, as `NAME-3bit` within `output`.
        group_size: 32, 64 (the default) or 128.
        progress: Receives the stages, notes and warnings.
        distributed: Share the work with the other ranks that `mlx.launch` started, all of which
            must make the same call. Without it, this process works alone.
        mode: `affine` (the default), `mxfp4`, `nvfp4` or `mxfp8`.
        method: `imatrix` (the default), `gptq`, `learned` or `rtn`.
        layers: Other schemes for some layers, as `{"lm_head": 8}` or `["mlp=6:32"]`.
        quant_predicate: One of mlx-lm's mixed recipes, as `mixed_4_6`.
        target_bpw, max_size: A size budget: in bits per weight, or for the folder, as `"5GB"`.
        fit, context: The best model for a Mac of this memory, as `"16GB"`, at so many tokens.
        kv_bits, prefill_step_size: Let `fit` plan for these arguments of mlx-lm's `generate`.
        recipe: A saved plan to replay.
        dtype: The type of the scales and of all that stays float.
        calibration: A file, a folder of images or recordings, or a list of strings or chats.
        calibration_tokens: How much of it to use.
        statistics: A file that keeps what calibration computes, for later runs.
        distill, distill_tokens: Then tune scales, biases and norms, on so many tokens.
        seed: For sampled text and the order of distillation.
        adapter: A LoRA or DoRA adapter to merge in first.
        requantize, dequantize: Round a quantized source again, or write it as floats.
        stream: Read a Hub source as it is needed, and never hold it whole on disk. By default that
            is done if it does not fit.
        draft: Insist on the draft head for speculative decoding, or leave it out.
        text_only, drop: Leave out the towers, or tensors that have no place in the architecture.
        revision, trust_remote_code: The source's branch or commit, and whether its code may run.
        overwrite: Replace a checkpoint that is at `output`.
        dry_run: Only plan, from headers alone.
        check, exact_errors: Run the smoke check or not, and measure errors on all the rows.
        base_model: The Hub id that the card names, for a local source.
        upload_repo: Upload the result there, with `private`, `public`, `force`, `create_pr`,
            `text`, `data`, `tasks` and `task_limit` as for `upload_model`.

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
