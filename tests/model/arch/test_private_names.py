"""Each fails when a stock library changes a private name that mlxq uses."""

import math
import re

from mlx_lm.models import llama
from mlx_vlm.utils import load_model

from mlxq.model.arch import private
from tests.support.commands import ROOT
from tests.support.models import TOKENS
from tests.support.vision_models import write_vlm


def test_the_classes_of_a_config():
    assert private.lm_classes({"model_type": "mistral"}) == (llama.Model, llama.ModelArgs)
    assert private.lm_classes({"model_type": "alpaca9"}) is None


def test_tagged_floats():
    tagged = {"limits": [0, {"__float__": "Infinity"}], "inner": {}}
    decoded = private.decode_floats(tagged)
    assert decoded["limits"] == [0, math.inf] and private.encode_floats(decoded) == tagged
    assert decoded["inner"] is not tagged["inner"]


def test_the_positions_that_qwen_remembers(tmp_path):
    speaker = load_model(write_vlm(tmp_path / "vlm", "qwen2_vl")).language_model
    speaker(TOKENS)
    assert speaker._position_ids is not None
    assert speaker._rope_deltas.shape == (1, 1)
    private.continue_text(speaker, 3)
    assert speaker._position_ids is None and speaker._rope_deltas.shape == (3, 1)


def test_no_other_file_uses_one_or_reads_a_graphs_text():
    uses = r"mlx_v?lm(\(\))?(\.\w+)*\._\w|utils\._\w|from mlx_v?lm\S* import .*\b_|export_to_dot"
    files = [
        file.name for file in (ROOT / "mlxq").rglob("*.py") if re.search(uses, file.read_text())
    ]
    assert sorted(files) == ["graph.py", "private.py"]
