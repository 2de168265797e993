"""`evaluate` by domain and by position."""

import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_tokenizer

from mlxq import convert_model, evaluate_models
from mlxq.calibration.windows import evaluation_text
from mlxq.storage.formats import tensor_files
from tests.support.models import change_tensors, kl, stock_model, tensors_of

TABLE = "model.embed_tokens.weight"


@pytest.mark.parametrize(
    "size", [{"windows": 40, "length": 256}, {"windows": 1, "length": 128}], ids=str
)
@pytest.mark.parametrize(("marks", "domain"), [("`_=()", "code"), ("éè", "other languages")])
def test_damage_to_one_kind_of_text_shows_in_its_domain(marks, domain, size, tiny, tmp_path):
    source = tiny("qwen2")
    damaged, table = shutil.copytree(source, tmp_path / "damaged"), tensors_of(source)[TABLE]
    table[mx.array(load_tokenizer(source).encode(marks))] *= -1
    change_tensors(damaged, {TABLE: table})
    [result] = evaluate_models(source, damaged, **size)
    assert [*result.by_domain] == ["prose", "code", "chat", "other languages"]
    assert result.by_domain.pop(domain) > 3 * max(result.by_domain.values())


def test_positions_are_those_that_stock_mlx_lm_gives(llama, tmp_path, out):
    (text := tmp_path / "text.txt").write_text(evaluation_text()[:400])
    convert_model(llama, out, bits=3, method="rtn")
    [result] = evaluate_models(llama, out, text=text, windows=1, length=64)
    tokens = mx.array([load_tokenizer(llama).encode(text.read_text())[:64]])
    logits = [stock_model(folder)(tokens) for folder in (llama, out)]
    quarters = [kl(*(x[:, start : start + 16] for x in logits)) for start in range(0, 64, 16)]
    assert [*result.by_position] == ["1-16", "17-32", "33-48", "49-64"] and result.by_domain is None
    assert np.allclose([*result.by_position.values()], quarters, rtol=0.01)


def test_more_checkpoints_cost_no_more_reading_of_the_source_and_no_more_memory(
    llama, out, monkeypatch
):
    def counting(data, path, offset):
        reads[-1] += len(data) * (path.parent == llama)
        usual(data, path, offset)

    convert_model(llama, out, method="rtn")
    reads, peaks, usual = [], [], tensor_files._read_into
    monkeypatch.setattr(tensor_files, "_read_into", counting)
    for count in (1, 6):
        reads.append(0)
        before, _ = mx.get_active_memory(), mx.reset_peak_memory()
        evaluate_models(llama, [out] * count, windows=4)
        peaks.append(mx.get_peak_memory() - before)
    assert reads[0] == reads[1] > 0 and peaks[1] < 1.3 * peaks[0]
