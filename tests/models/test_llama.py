import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from mlxq import convert_model
from models import llama
from tests.support.models import TOKENS


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("quantized", [False, True])
def test_it_gives_mlx_lms_logits(tiny, out, family, quantized):
    folder = tiny(family)
    if quantized:
        folder = convert_model(folder, out, layers=["mlp=6:32", "q_proj=none"], check=False).output
    ours, theirs = llama.load(folder), load_model(folder)[0]
    assert ours.model.embed_tokens.is_quantized == quantized
    for model in (ours, theirs):
        model.set_dtype(mx.float32)
    assert mx.allclose(ours(TOKENS), theirs(TOKENS), atol=1e-4)
