import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

import mlxq
from tests.support.models import TOKENS, assert_same_tensors, write_model

GPTQ = {"method": "gptq", "calibration_tokens": 512}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"bits": 4}),
        ("qwen3_moe", {"bits": 3, "method": "rtn", "layers": {"lm_head": None}}),
        ("gpt2", {"mode": "mxfp4"}),
        ("llama", GPTQ),
        ("qwen2", {"target_bpw": 5.5}),
    ],
    ids=str,
)
def test_it_gives_the_model_of_a_conversion(family, options, tiny, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = mlxq.load(tiny(family), **options)
    assert tokenizer.encode("the") and not list(tmp_path.iterdir())
    stock, _ = load_model(mlxq.convert_model(tiny(family), out, check=False, **options).output)
    assert_same_tensors(*(dict(tree_flatten(x.parameters())) for x in (model, stock)))
    assert mx.array_equal(model(TOKENS), stock(TOKENS))
    assert_same_tensors(mlxq.save(model, tmp_path / "saved"), out)


@pytest.mark.parametrize(
    "options", [{"method": "rtn"}, {}, GPTQ | {"calibration_tokens": 16}], ids=str
)
def test_memory_grows_by_the_codes_and_never_by_the_floats(options, tmp_path):
    peaks, sizes = [], []
    for depth in (2, 10):
        source = write_model(tmp_path / str(depth), num_hidden_layers=depth, intermediate_size=1024)
        mx.synchronize()
        before, _ = mx.get_active_memory(), mx.reset_peak_memory()
        mlxq.load(source, bits=2, **options)
        peaks.append(mx.get_peak_memory() - before)
        sizes.append((source / "model.safetensors").stat().st_size)
    assert peaks[1] - peaks[0] < 0.7 * (sizes[1] - sizes[0])


def test_what_it_cannot_do_is_refused(llama, out):
    with pytest.raises(mlxq.OptionError, match="distill needs convert_model"):
        mlxq.load(llama, bits=4, distill=True)
    with pytest.raises(mlxq.OptionError, match="quantize_model"):
        mlxq.load(llama, load_model(llama)[0], bits=4)
    with pytest.raises(mlxq.SourceError, match="already quantized"):
        mlxq.load(mlxq.convert_model(llama, out, method="rtn").output, bits=3)
