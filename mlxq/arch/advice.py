"""What a model of mlx-lm's or mlx-vlm's says about its own layers."""

import mlx.nn as nn

from mlxq.plan.planner import Advice
from mlxq.tensor.scheme import Scheme


def protected_layers(module: nn.Module, layers: dict[str, nn.Module]) -> dict[str, Advice]:
    """Those that its `quant_predicate` sets apart, such as MoE routers."""
    predicate = getattr(module, "quant_predicate", None)
    verdicts = {path: predicate(path, layer) for path, layer in layers.items() if predicate}
    reason = "the architecture protects it"
    return {
        path: Advice(Scheme.for_mlx(**verdict) if verdict else None, reason)
        for path, verdict in verdicts.items()
        if isinstance(verdict, dict) or not verdict
    }
