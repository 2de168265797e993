"""Planning for a source in another integer format, whose codes are kept wherever they can be."""

from dataclasses import replace

from mlxq.plan.plan import LayerPlan
from mlxq.plan.request import Advice, Repacking
from mlxq.runtime.errors import OptionError
from mlxq.tensor.lazy import Encoding
from mlxq.tensor.scheme import BITS, GROUP_SIZES, Scheme


def own_scheme(encoding: Encoding) -> Scheme:
    """The source's own or, where MLX lacks that, the nearest that is no coarser."""
    bits = next(bits for bits in BITS if bits >= min(encoding.bits, BITS[-1]))
    group = max((g for g in GROUP_SIZES if g <= encoding.group_size), default=GROUP_SIZES[0])
    return encoding.scheme or Scheme.for_mlx(bits, group)


def default_for(encoding: Encoding | None, scheme: Scheme, asked: Repacking) -> Advice:
    if encoding is None:
        return Advice(scheme, "") if asked.names_a_scheme else Advice(None, "float in the source")
    if scheme.is_integer:
        own = own_scheme(encoding)
        scheme = Scheme.for_mlx(asked.bits or own.bits, asked.group_size or own.group_size)
    if scheme == encoding.scheme:
        return Advice(scheme, f"{encoding.name} codes, repacked unchanged")
    return Advice(scheme, f"{encoding.name}, dequantized and quantized again")


def with_codes(
    path: str, layer: LayerPlan, encoding: Encoding | None, asked: Repacking
) -> LayerPlan:
    """Refuses a second rounding that was not asked for."""
    if not (encoding and layer.scheme):
        return layer
    if encoding.obstacle and not asked.requantize:
        raise OptionError(
            f"MLX cannot hold the codes of {path}, since {encoding.obstacle}; pass --requantize to "
            "round it a second time, best with more --bits"
        )
    own = own_scheme(encoding)
    if layer.scheme != own and layer.shape[-1] % GROUP_SIZES[0] == 0 and not asked.requantize:
        raise OptionError(
            f"{path} is {encoding.name} ({own}), and making it {layer.scheme} rounds it a second "
            "time; pass --requantize to accept that, or keep the source's own widths"
        )
    return replace(layer, keeps_codes=layer.scheme == encoding.scheme)
