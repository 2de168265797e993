"""Whether a model is still itself without the tensors that its architecture does not use."""

import re

import mlx.core as mx

from mlxq.arch.architecture import Architecture
from mlxq.arch.binding import Binding
from mlxq.arch.config import without_draft_layers
from mlxq.runtime.errors import SourceError
from mlxq.runtime.wording import some_of

# Values that a model works out again, and the ranges of simulated activation quantization.
_BUFFER = re.compile(
    r"(inv_freq|position_ids|token_type_ids|(attn|attention)\.(masked_)?bias|causal_mask|"
    r"(cos|sin)_cached|rope\.freqs|num_batches_tracked|_extra_state|"
    r"\.(input|output|activation|prob|[qkv]|kv)_(scale|scale_ub|zero_point))$"
)
# Parts that text does not pass through.
_SPARE_PART = re.compile(r"mtp|nextn|draft|vis(ion|ual)|audio|image|multi_modal|mm_proj|pooler\.")


def _is_inside(name: str, paths: set[str]) -> bool:
    """Whether it belongs to a layer of the model, or lies within one of its numbered blocks."""
    block = re.match(r".*?\.\d+(?=\.)", name)
    return name.rpartition(".")[0] in paths or bool(block and block[0] in paths)


def check_unused(architecture: Architecture, binding: Binding) -> list[str]:
    """Refuse to drop what the output depends on, and return the tensors that only may matter."""
    module, config = binding.model.module, architecture.config
    layers = {name.rpartition(".")[0] for name in binding.model.tensors} - {""}
    paths = layers | {path for path, _ in module.named_modules() if path[-1:].isdigit()}
    unclaimed = [name for name in binding.unclaimed if not _BUFFER.search(name)]
    inside = [name for name in unclaimed if _is_inside(name, paths)]
    # Some quantizers give every layer a bias, of zeros where the model has none.
    if needed := [
        name
        for name in inside
        if not name.endswith(".bias") or mx.any(binding.unclaimed[name].read())
    ]:
        raise SourceError(
            f"{architecture.library}'s {config.get('model_type')} has no place for "
            f"{some_of(needed)} under this config, and would compute something else without that"
        )
    doubtful = [name for name in unclaimed if name not in inside and not _SPARE_PART.search(name)]
    if without_draft_layers(config) != config:  # They may be stored as further blocks.
        doubtful = [name for name in doubtful if not re.search(r"layers\.\d", name)]
    return doubtful
