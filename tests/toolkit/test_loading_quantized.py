import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

import mlxq
from mlxq.model.engine import materialize
from tests.support.models import TOKENS, assert_same_tensors, write_model

GPTQ = {"method": "gptq", "calibration_tokens": 512}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"bits": 4}),
        ("qwen3_moe", {"bits": 3, "method": "rtn", "layers": {"lm_head": None}}),
        ("gpt2", {"mode": "mxfp4"}),
        ("llama", GPTQ | {"bits": 4}),
        ("qwen2", {"target_bpw": 5.5}),
    ],
    ids=str,
)
def test_it_gives_the_model_of_a_conversion(family, options, tiny, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # `load` samples in float32. On a GPU, a conversion samples in the stored type.
    monkeypatch.setattr(materialize, "has_gpu", lambda: False)
    model, tokenizer = mlxq.load(tiny(family), **options)
    assert tokenizer.encode("the") and not list(tmp_path.iterdir())
    stock, _ = load_model(mlxq.convert_model(tiny(family), out, check=False, **options).output)
    assert_same_tensors(*(dict(tree_flatten(x.parameters())) for x in (model, stock)))
    assert mx.array_equal(model(TOKENS), stock(TOKENS))
    assert_same_tensors(mlxq.save(model, tmp_path / "saved"), out)


def growth_with_depth(folder, memory_of):
    """As a share of the source's own growth."""
    used, sizes = [], []
    for depth in (2, 10):
        source = write_model(folder / str(depth), num_hidden_layers=depth, intermediate_size=1024)
        mx.synchronize()
        before, _ = mx.get_active_memory(), mx.reset_peak_memory()
        used.append(memory_of(source) - before)
        sizes.append((source / "model.safetensors").stat().st_size)
    return (used[1] - used[0]) / (sizes[1] - sizes[0])


@pytest.mark.parametrize("method", ["rtn", "imatrix"])
def test_memory_grows_by_the_codes_and_never_by_the_floats(method, tmp_path):
    def peak(source):
        mlxq.load(source, bits=2, method=method)
        return mx.get_peak_memory()

    assert growth_with_depth(tmp_path, peak) < 0.7


def test_nor_does_gptq_hold_them_while_it_samples_or_solves(tmp_path):
    """Between its steps: within one, the peak varies with the threads' timing by more than that."""

    def held():
        mx.synchronize()  # Work that a GPU has under way holds its temporary arrays.
        return mx.get_active_memory()

    def held_in_each_stage(source):
        progress, stages = mlxq.Progress(), []
        progress.stage = lambda *_: stages.append([held()])
        progress.advance = lambda *_: stages[-1].append(held())
        mlxq.load(source, bits=2, method="gptq", calibration_tokens=16, progress=progress)
        return np.array([*map(max, stages)])

    growth = growth_with_depth(tmp_path, held_in_each_stage)
    assert len(growth) >= 3 and growth.max() < 0.7


def test_what_it_cannot_do_is_refused(llama, out):
    with pytest.raises(mlxq.OptionError, match="load has no option distill="):
        mlxq.load(llama, bits=4, distill=True)
    with pytest.raises(mlxq.OptionError, match="quantize_model"):
        mlxq.load(llama, load_model(llama)[0], bits=4)
    with pytest.raises(mlxq.SourceError, match="already quantized"):
        mlxq.load(mlxq.convert_model(llama, out, method="rtn").output, bits=3)


@pytest.mark.parametrize(
    "options",
    [{"seed": 0}, {"method": "gptq"}, {"layers": {"mlp": 8}}, {"requantize": True}],
    ids=str,
)
def test_an_option_of_quantizing_needs_a_size(llama, options):
    with pytest.raises(mlxq.OptionError, match="needs a size such as bits=4"):
        mlxq.load(llama, **options)


def test_a_dtype_alone_casts_and_quantizes_nothing(llama, out):
    for folder in (llama, mlxq.convert_model(llama, out, method="rtn").output):
        (stock := load_model(folder)[0]).set_dtype(mx.float16)
        model, _ = mlxq.load(folder, dtype="float16")
        assert_same_tensors(*(dict(tree_flatten(x.parameters())) for x in (model, stock)))
