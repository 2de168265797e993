"""Which weights a conversion merges its adapter into, and how the update is kept from rounding."""

from collections.abc import Sequence
from dataclasses import replace

from mlxq.formats.mlx_checkpoint import MLX
from mlxq.pipeline.float_source import find_float_source
from mlxq.pipeline.open_model import OpenModel
from mlxq.pipeline.options import ConvertOptions
from mlxq.pipeline.update_rounding import UpdateRounding
from mlxq.runtime import Progress
from mlxq.tensor.dtypes import dtype_name


def _names_own_scheme(base: OpenModel, options: ConvertOptions) -> bool:
    """Whether the size that is asked for is only the MLX checkpoint's own, spelt out."""
    is_plain = not (options.has_budget or options.quant_predicate or options.rules)
    return is_plain and not options.stays_float and options.scheme == base.source.mlx_scheme


def _rounding(base: OpenModel, each: Sequence[ConvertOptions]) -> UpdateRounding:
    if all(dtype_name(options.dtype) == "float32" for options in each):
        return UpdateRounding.NONE
    for options in each:
        solves = any(map(options.is_given, ("method", "calibration", "statistics", "distill")))
        # An MLX checkpoint keeps its codes as a whole, or else is quantized anew.
        resizes = base.source.format == MLX and (options.names_a_size or options.rules)
        if solves or resizes or options.has_budget or options.stays_float:
            return UpdateRounding.FLOATS
    return UpdateRounding.CODES


def open_for_merging(
    base: OpenModel, each: Sequence[ConvertOptions], progress: Progress
) -> tuple[OpenModel, list[ConvertOptions]]:
    """Return the model to convert, with its adapter, and the options of each size for it.

    Args:
        base: What the user gave as the source, without the adapter.
    """
    folder = base.folder
    found = None if any(options.stays_float for options in each) else find_float_source(base)
    if len(each) == 1 and _names_own_scheme(base, each[0]):
        unsized = [replace(each[0], bits=None, group_size=None, mode=None)]
        each = unsized if found or _rounding(base, unsized) == UpdateRounding.CODES else each
    if found:
        found.announce(each[0], progress)
        each = [replace(options, **found.options(options)) for options in each]
        folder = found.source.folder
    opened = OpenModel(
        folder,
        progress,
        base.trust_remote_code,
        adapter=each[0].adapter,
        omissions=each[0].omissions,
        trained_on=base if found else None,
        rounding=_rounding(found.source if found else base, each),
    )
    return opened, list(each)
