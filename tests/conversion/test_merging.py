"""A merge keeps the fine-tune, by stock mlx-lm's view of the weights, or is refused."""

import json
import re
import shlex
import shutil

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx.utils import tree_flatten

from mlxq import OutputError, QuantizationError, SourceError, convert_model
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.ranged import round_to_nearest
from mlxq.tensor.solvers.stochastic import with_update_in_codes
from tests.support.models import (
    CHAT_TEMPLATE,
    assert_same_tensors,
    change_tensors,
    config_of,
    stock_model,
    store,
    tensors_of,
)

SCALE = 20.0
SHAPES = {"gate_proj": (256, 128), "up_proj": (256, 128), "down_proj": (128, 256)}
LAYERS = {f"model.layers.{n}.mlp.{name}": x for n in (0, 1) for name, x in SHAPES.items()}


def write_adapter(folder, size=5e-4, names=("lora_a", "lora_b"), config=None):
    """Return mlx-lm's adapter and its updates. By default they are a twentieth of a 4-bit step."""
    factors, updates = {}, {}
    for path, (rows, width) in LAYERS.items():
        a, b = mx.random.normal((width, 8)) / 20, size * mx.random.normal((8, rows))
        factors |= {f"{path}.{names[0]}": a, f"{path}.{names[1]}": b}
        updates[f"{path}.weight"] = SCALE * (a @ b).T
    folder.mkdir()
    config = config or {"fine_tune_type": "lora", "lora_parameters": {"rank": 8, "scale": SCALE}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    store(folder, factors, "adapters.safetensors")
    return folder, updates


def share_left(base, merged, updates):
    before, after = (dict(tree_flatten(stock_model(x).parameters())) for x in (base, merged))
    moved = sum(((after[name] - before[name]) * x).sum() for name, x in updates.items())
    return (moved / sum(mx.square(x).sum() for x in updates.values())).item()


@pytest.fixture
def adapter(tmp_path):
    return write_adapter(tmp_path / "adapter")


@pytest.fixture
def orphan(llama, tmp_path):
    """A checkpoint whose source is gone."""
    base = convert_model(llama, tmp_path / "base", layers={"down_proj": 6}, check=False).output
    shutil.rmtree(llama)
    return base


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bits": 6, "group_size": 32, "method": "rtn", "layers": {"embed_tokens": 8}},
        {"quant_predicate": "mixed_4_6", "method": "rtn"},
        {"target_bpw": 5, "dtype": "float16"},
    ],
    ids=str,
)
def test_the_float_source_is_quantized_again_with_the_same_plan(
    llama, tmp_path, out, adapter, options
):
    base = convert_model(llama, tmp_path / "base", check=False, **options)
    report = convert_model(base.output, out, adapter=adapter[0], check=False)
    assert 0.9 < share_left(base.output, out, adapter[1]) < 1.1
    assert config_of(out) == config_of(base.output) and report.source == "llama"
    assert report.settings["method"] == base.settings["method"]
    assert any("float source" in x and "Nothing is downloaded" in x for x in report.notes)


def test_a_source_on_the_hub_is_fetched_and_the_card_pins_it_all(
    hub, llama, tmp_path, out, adapter
):
    hub.publish("org/tiny", llama)
    hub.publish("org/adapter", adapter[0])
    base = convert_model("org/tiny", tmp_path / "base", method="rtn", stream=True).output
    (base / "chat_template.jinja").write_text(edited := CHAT_TEMPLATE + "{# edited #}")
    report = convert_model(base, out, adapter="org/adapter", requantize=True)
    assert any(re.search(r"org/tiny.* [\d.]+ kB will be downloaded", x) for x in report.notes)
    assert (out / "chat_template.jinja").read_text() == edited
    assert f"org/adapter/tree/{hub.commit('org/adapter')}" in report.arguments
    assert_same_tensors(
        out, convert_model(llama, tmp_path / "direct", method="rtn", adapter=adapter[0]).output
    )


def test_weights_that_do_not_come_from_the_recorded_source_are_noticed(
    hub, llama, tmp_path, out, adapter
):
    hub.publish("org/tiny", llama)
    base = convert_model("org/tiny", tmp_path / "base", method="rtn").output
    change_tensors(base, {"model.norm.weight": 2 * tensors_of(base)["model.norm.weight"]})
    with pytest.raises(SourceError, match="was not converted from org/tiny"):
        convert_model(base, out, adapter=adapter[0], requantize=True)


def test_another_model_of_the_sources_name_is_not_taken_for_it(llama, tmp_path, out, adapter):
    base = convert_model(llama, tmp_path / "base", method="rtn").output
    change_tensors(
        llama, {name: 2 * x for name, x in tensors_of(llama).items() if name in adapter[1]}
    )
    report = convert_model(base, out, adapter=adapter[0], requantize=True)
    assert report.source == "base" and share_left(base, out, adapter[1]) > 0.85


def test_the_checkpoint_that_was_trained_on_is_not_overwritten(llama, tmp_path, adapter):
    base = convert_model(llama, tmp_path / "base", method="rtn").output
    with pytest.raises(OutputError, match="holds the source"):
        convert_model(base, base, adapter=adapter[0], overwrite=True)


@pytest.mark.parametrize("size", [1e-4, 2e-3, 5e-2])
@pytest.mark.parametrize("options", [{}, {"bits": 4, "group_size": 64}], ids=str)
def test_without_a_source_the_update_goes_onto_the_same_grids(orphan, tmp_path, out, size, options):
    folder, updates = write_adapter(tmp_path / "adapter", size)
    convert_model(orphan, out, adapter=folder, requantize=True, check=False, **options)
    assert 0.85 < share_left(orphan, out, updates) < 1.1
    assert config_of(out) == config_of(orphan)
    untouched = [
        {k: x for k, x in tensors_of(f).items() if ".mlp." not in k} for f in (orphan, out)
    ]
    assert_same_tensors(*untouched)


def test_a_method_that_erases_the_update_is_refused_with_a_command_that_keeps_it(
    checkpoint, out, adapter, run, refused
):
    flags = ["--adapter", adapter[0], "--requantize", "--method", "rtn", "-o", out]
    error = refused("convert", checkpoint, *flags)
    assert "erases the adapter" in error and not out.exists()
    command = shlex.split(re.search("`(.*)`", error)[1])
    run(*command[command.index("convert") :])
    assert share_left(checkpoint, out, adapter[1]) > 0.8


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_update_below_the_last_bit_of_a_float_source_is_kept(llama, tmp_path, out, dtype):
    change_tensors(llama, {k: x.astype(getattr(mx, dtype)) for k, x in tensors_of(llama).items()})
    folder, updates = write_adapter(tmp_path / "adapter", 1e-6)
    convert_model(llama, out, bits=16, adapter=folder)
    assert share_left(llama, out, updates) == pytest.approx(1, abs=0.1)


def test_dequantizing_merges_into_the_weights_that_were_trained_on(llama, tmp_path, out, adapter):
    base = convert_model(llama, tmp_path / "base", method="rtn").output
    assert convert_model(base, out, adapter=adapter[0], dequantize=True).source == "base"
    assert share_left(base, out, adapter[1]) == pytest.approx(1, abs=0.02)


def test_two_bits_cannot_hold_an_update_at_the_ends_of_their_grid(llama, tmp_path, out, adapter):
    signs = {k: mx.sign(x) / 16 for k, x in tensors_of(llama).items() if k in adapter[1]}
    change_tensors(llama, signs)
    base = convert_model(llama, tmp_path / "base", bits=2, method="rtn").output
    shutil.rmtree(llama)
    with pytest.raises(QuantizationError, match="erases the adapter"):
        convert_model(base, out, adapter=adapter[0], requantize=True, check=False)


def test_mlx_vlms_earlier_format(llama, tmp_path, out):
    config = {"rank": 8, "alpha": 8 * SCALE, "dropout": 0.1}
    folder, updates = write_adapter(tmp_path / "adapter", 0.02, ("A", "B"), config)
    convert_model(llama, out, bits=16, adapter=folder)
    assert share_left(llama, out, updates) == pytest.approx(1, abs=0.01)


@given(st.sampled_from([2, 3, 4, 5, 6, 8]), st.integers(1, 15), st.floats(0, 0.02))
def test_stochastic_codes_do_not_depend_on_how_the_rows_are_split(bits, cut, size):
    weight, noise = mx.random.normal((2, 16, 64), key=mx.random.key(bits))
    base = LazyTensor.of_rows(round_to_nearest(weight, Scheme.for_mlx(bits)), (16, 64), mx.float32)
    read = with_update_in_codes(base, LazyTensor.of(base.read() + size * noise), 7).encoding.read
    parts = mx.concatenate([read(0, cut).codes, read(cut, 16).codes])
    assert mx.array_equal(parts, read(0, 16).codes)
    assert size or mx.array_equal(parts, base.encoding.read(0, 16).codes)
