"""mlxq leaves the libraries of the process that calls it as they are, at every moment."""

import pytest

import mlxq
import mlxq.nn as nn
from tests.support.commands import python
from tests.support.draft_heads import write_qwen

# Looks at the libraries whenever a function of mlxq's is entered for the first time.
WATCH = """
import logging, sys, threading
import huggingface_hub, mlx.core as mx, mlx_lm, mlx_vlm, mlxq
from mlx_vlm.models import rope_utils
import pytest
import mlxq
import mlxq.nn as nn
from mlxq.quality import agreement

def state():
    owners = (mx, mx.array, mx.metal, type(huggingface_hub.get_session()), rope_utils)
    values = {(str(x), name): id(value) for x in owners for name, value in list(vars(x).items())}
    for name in ("", "transformers", "huggingface_hub"):
        logger = logging.getLogger(name)
        values["logger", name] = logger.level, len(logger.filters), len(logger.handlers)
    return values | {"bars": huggingface_hub.utils.are_progress_bars_disabled()}

def watch(frame, event, argument):
    if event == "call" and frame.f_code not in seen and "mlxq" in frame.f_code.co_filename:
        seen.add(frame.f_code)
        changed.update(key for key, value in state().items() if before.get(key, value) != value)

agreement._SMALL = agreement._THINNED = 0
before, changed, seen = state(), set(), set()
threading.setprofile(watch)
sys.setprofile(watch)
report = mlxq.convert_model("org/tiny", sys.argv[1], check=False, upload_repo="me/q")
sys.setprofile(None)
assert report.memory and {"_write_thinned", "_trace_in_child"} <= {code.co_name for code in seen}
print(sorted(changed, key=str))
"""


def test_a_conversion_from_the_hub_and_back_changes_nothing_of_theirs(hub, tmp_path, out):
    hub.publish("org/tiny", write_qwen(tmp_path / "source"))
    assert python("-c", WATCH, out).stdout == "[]\n"


def test_a_warning_points_at_the_line_that_called_mlxq():
    model = nn.Sequential(nn.Linear(64, 100), nn.Linear(100, 64))
    with pytest.warns(mlxq.MlxqWarning) as caught:
        mlxq.quantize_model(model, bits=4)
    assert {warning.filename for warning in caught} == {__file__}
