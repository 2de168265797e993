import mlx.core as mx
import pytest

from mlxq import MlxqWarning, Progress, Scheme, SourceError, convert_model
from mlxq.calibration.sensitivity import measure_sensitivity, rounding_losses
from mlxq.methods.gptq.residuals import find_residual_projections
from mlxq.model.engine import backward
from mlxq.tensor.solvers.ranged import round_to_nearest
from tests.support.models import TOKENS, kl, own_text, stock_model, write_model
from tests.support.opening import bound


def test_the_estimate_is_near_the_loss_that_each_layer_alone_causes(tiny):
    opened, stock = bound(tiny("qwen2"), Progress()), stock_model(tiny("qwen2"))
    model, text = opened.model, own_text(tiny("qwen2"), 8)
    batches, wanted = [window[None] for window in text], stock(text)
    found = measure_sensitivity(
        model, model.layers, batches, opened.task.fisher_probe, None, Progress()
    )
    for path, layer in ((p, x) for p, x in stock.named_modules() if p in found):
        [estimate] = rounding_losses(model.weight(path), [Scheme()], found[path], round_to_nearest)
        weight, layer.weight = layer.weight, mx.dequantize(*mx.quantize(layer.weight))
        assert 0.7 < estimate / kl(wanted, stock(text)) < 1.4, path
        layer.weight = weight


def test_a_budget_reads_each_layer_as_often_whatever_the_depth(tmp_path, monkeypatch):
    run_layer, calls, counts = backward.run_layer, [], []
    monkeypatch.setattr(backward, "run_layer", lambda *own: calls.append(1) or run_layer(*own))
    for depth in (1, 2, 3):
        source = write_model(tmp_path / f"{depth}", num_hidden_layers=depth)
        convert_model(source, tmp_path / f"{depth}-out", target_bpw=5, check=False)
        counts.append(len(calls) - sum(counts))
    assert counts[2] - counts[1] == counts[1] - counts[0] > 0


def test_without_gradients_a_budget_warns_and_distillation_is_refused_at_once(
    llama, out, monkeypatch
):
    def fail(*_):
        raise ValueError("[Primitive::vjp] Not implemented")

    monkeypatch.setattr(backward, "layer_gradients", fail)
    with pytest.warns(MlxqWarning, match="spread evenly.*Not implemented"):
        assert 4.95 < convert_model(llama, out, target_bpw=5).bits_per_weight <= 5
    monkeypatch.setattr(Progress, "stage", lambda *_: pytest.fail("work began"))
    with pytest.raises(SourceError, match="--distill needs gradients"):
        convert_model(llama, out.with_name("tuned"), distill=True)


@pytest.mark.parametrize(
    ("family", "writers"),
    [
        ("llama", ["self_attn.o_proj", "mlp.down_proj"]),
        ("gpt2", ["attn.c_proj", "mlp.c_proj"]),
        ("qwen3_moe", ["self_attn.o_proj"]),
        ("gemma2", []),  # Its layers' outputs pass a norm first.
    ],
)
def test_the_layers_that_add_to_the_residual_stream_are_found(tiny, family, writers):
    found = find_residual_projections(bound(tiny(family), Progress()).model, TOKENS)
    assert [".".join(path.split(".")[-2:]) for path in found] == 2 * writers
    assert all(writer.gain == pytest.approx(1) for writer in found.values())
