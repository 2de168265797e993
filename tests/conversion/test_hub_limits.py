"""What a stream asks of the Hub, and how it survives the Hub's limits and outages."""

import json
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import save_file

from mlxq import HubError, Progress, SourceError, convert_model
from tests.support.hub import URL_SECONDS, WINDOW_SECONDS
from tests.support.interrupting import AtStage, Interrupting
from tests.support.models import (
    assert_same_tensors,
    change_config,
    change_tensors,
    relabel,
    store,
    tensors_of,
    write_model,
)
from tests.support.published import random_fp4

WEIGHTS = "model.safetensors"
EXPERTS = {"num_hidden_layers": 8, "num_experts": 8, "moe_intermediate_size": 512}


def fetched_share(hub, source):
    size = sum(file.stat().st_size for file in source.glob("*.safetensors"))
    return sum(count for _, _, count in hub.ranges) / size


def resolved(hub):
    return Counter(name for _, name in hub.resolves if name.endswith(".safetensors"))


def projections(tensors):
    return [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]


def to_nvfp4(source):
    tensors = tensors_of(source)
    paths = [path for path in projections(tensors) if ".experts." in path]
    for number, path in enumerate(paths):
        rows, width = tensors[f"{path}.weight"].shape
        tensors[f"{path}.weight"] = random_fp4((rows, width), number)[0]
        tensors[f"{path}.weight_scale"] = mx.full((rows, width // 16), 0x50, mx.uint8)
        # A power of two makes the reader look at the scales before it plans.
        tensors[f"{path}.weight_scale_2"] = mx.array(0.001 if number % 9 else 2.0**-10)
    store(source, tensors)
    relabel(source, {f"{path}.weight_scale": "F8_E4M3" for path in paths})
    change_config(source, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})


def to_gptq(source):
    tensors = tensors_of(source)
    random = np.random.default_rng(0)
    for path in projections(tensors):
        rows, width = tensors.pop(f"{path}.weight").shape
        words = random.integers(-(2**31), 2**31, (width // 8, rows), np.int32)
        tensors[f"{path}.qweight"] = mx.array(words)
        tensors[f"{path}.qzeros"] = mx.full((width // 128, rows // 8), 0x77777777, mx.int32)
        tensors[f"{path}.scales"] = mx.full((width // 128, rows), 0.01, mx.float16)
    store(source, tensors)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
    change_config(source, quantization_config=settings)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A source whose matrices are too large to be fetched before the work, and its conversion."""
    folder = tmp_path_factory.mktemp("wide")
    source = write_model(folder / "source", intermediate_size=1024)
    return source, convert_model(source, folder / "local", method="rtn").output


@pytest.fixture
def model(hub, wide):
    hub.publish("org/model", wide[0])


def stream(out, **options):
    return convert_model("org/model", out, **{"method": "rtn", "stream": True} | options)


@pytest.mark.parametrize("method", ["rtn", "imatrix"])
def test_experts_are_fetched_in_a_few_large_requests(hub, tmp_path, out, method):
    source = write_model(
        tmp_path / "source", "qwen3_moe", mx.float16, **EXPERTS | {"num_experts": 24}
    )
    save_file({k: np.array(x) for k, x in tensors_of(source).items()}, source / WEIGHTS)
    hub.publish("org/model", source)
    report = stream(out, method=method, dtype=None if method == "rtn" else "bfloat16")
    assert resolved(hub) == {WEIGHTS: 1} and not hub.tokens_on_storage
    assert len(hub.ranges) < len(tensors_of(source)) / 8
    assert fetched_share(hub, source) < 1.15 and report.verified["source"] > 10


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("quantize", [to_nvfp4, to_gptq])
def test_a_source_whose_codes_are_kept_is_fetched_once(hub, tmp_path, out, quantize, check):
    quantize(source := write_model(tmp_path / "source", "qwen3_moe", **EXPERTS))
    hub.publish("org/model", source)
    report = convert_model("org/model", out, stream=True, check=check)
    assert fetched_share(hub, source) < 1.3
    assert not any("times the source" in note for note in report.notes)
    local = convert_model(source, tmp_path / "local", check=check)
    assert_same_tensors(out, local.output)
    assert (report.layers, report.check) == (local.layers, local.check)


def test_a_router_that_is_not_a_layer_costs_no_second_pass(hub, tmp_path, out):
    source = write_model(tmp_path / "source", "deepseek_v3", num_hidden_layers=12)
    hub.publish("org/model", source)
    stream(out, method="imatrix")
    assert fetched_share(hub, source) < 1.3


def test_planning_reads_one_state_for_bitsandbytes_weights_that_are_alike(hub, tmp_path, out):
    source = write_model(tmp_path / "source", "qwen3_moe", num_experts=16)
    tensors = tensors_of(source)
    for number, path in enumerate(projections(tensors)):
        weight = tensors[name := f"{path}.weight"]
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": weight.shape}
        state |= {"nested_blocksize": 256, "nested_offset": number / 100}
        blocks = weight.size // 64
        tensors |= {
            name: mx.full((weight.size // 2, 1), 0xFF, mx.uint8),
            f"{name}.absmax": mx.zeros(blocks, mx.uint8),
            f"{name}.nested_absmax": mx.ones(-(-blocks // 256)),
            f"{name}.nested_quant_map": mx.zeros(256),
            f"{name}.quant_map": mx.linspace(-1, 1, 16),
            f"{name}.quant_state.bitsandbytes__nf4": mx.array(bytearray(json.dumps(state), "utf8")),
        }
    store(source, tensors)
    change_config(
        source, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True}
    )
    hub.publish("org/model", source)
    convert_model("org/model", out, requantize=True, dry_run=True)
    assert len(hub.ranges) < 12
    # Every value is its weight's own offset.
    convert_model("org/model", out, dequantize=True, check=False, stream=True)
    found = tensors_of(out)
    for number, path in enumerate(projections(tensors)):
        if "self_attn" in path:
            assert mx.allclose(found[f"{path}.weight"], mx.array(number / 100), rtol=0.01)


def test_an_outage_of_ten_minutes_is_survived_and_shown(hub, model, wide, out):
    def fail():
        hub.down_until = hub.now + 600

    report = stream(out, progress=(progress := AtStage("Quantizing", fail)))
    assert hub.now >= 600
    assert_same_tensors(out, wide[1])
    assert any("Waiting for org/model" in note and "503" in note for note in progress.notes)
    assert not any("Waiting" in note for note in report.notes)


def test_an_endless_outage_ends_with_its_cause(hub, model, out):
    hub.faults["GET /storage"] = [502] * 1000
    with pytest.raises(HubError, match=r"server error \(502"):
        stream(out)
    assert 600 < hub.now < 1200


@pytest.mark.parametrize("fault", [429, 503, 520, 0])
@pytest.mark.parametrize("where", ["HEAD .*resolve.*safetensors", "GET /storage"])
def test_a_header_is_asked_for_again(hub, model, out, where, fault):
    hub.faults[where] = [fault]
    assert convert_model("org/model", out, dry_run=True).parameters
    assert not hub.faults[where]


def test_the_rate_limit_is_waited_out_as_its_header_says(hub, model, out):
    hub.faults["HEAD .*resolve.*safetensors"] = [lambda: setattr(hub, "most_resolves", 0)]
    progress = Progress()
    progress.waiting = lambda _: setattr(hub, "most_resolves", 100)
    stream(out, progress=progress)
    assert hub.now == WINDOW_SECONDS + 1


def test_an_expired_url_is_renewed_once(hub, model, wide, out):
    stream(out, progress=AtStage("Quantizing", lambda: hub.sleep(URL_SECONDS + 1)))
    assert resolved(hub) == {WEIGHTS: 2} and hub.now == URL_SECONDS + 1
    assert_same_tensors(out, wide[1])


def test_a_new_url_that_is_refused_too_is_an_error(hub, model, out):
    hub.faults["GET /storage"] = [403] * 99
    with pytest.raises(HubError, match="403") as caught:
        stream(out)
    assert resolved(hub) == {WEIGHTS: 2} and "/storage" not in str(caught.value)


@pytest.mark.parametrize("size", [4, 200, -1])
def test_a_truncated_file_is_refused_from_its_header(hub, model, out, size):
    hub.repos["org/model"][WEIGHTS] = hub.repos["org/model"][WEIGHTS][:size]
    with pytest.raises(SourceError, match=f"{WEIGHTS} in org/model is truncated"):
        convert_model("org/model", out, dry_run=True)


def interrupt(out):
    with pytest.raises(KeyboardInterrupt):
        stream(out, progress=Interrupting(200_000))


def is_resumed(out):
    return any("Resuming" in note for note in stream(out).notes)


def test_only_a_commit_to_the_weights_restarts_a_run(hub, llama, out):
    hub.publish("org/model", llama)
    interrupt(out)
    (llama / "README.md").write_text("# A new title")
    (llama / "chat_template.jinja").write_text("{{ messages[0].content }}")
    change_config(llama, eos_token_id=[260, 261])
    hub.publish("org/model", llama)
    assert is_resumed(out)

    shutil.rmtree(out)
    interrupt(out)
    change_tensors(llama, {"model.norm.weight": mx.full(128, 2, mx.bfloat16)})
    hub.publish("org/model", llama)
    assert not is_resumed(out)


def test_a_journal_that_names_the_commit_is_resumed(hub, model, out, monkeypatch):
    with monkeypatch.context() as earlier:
        by_commit = f"{hub.commit('org/model')} {[WEIGHTS]}"
        earlier.setattr("mlxq.storage.formats.source.Source.fingerprint", lambda _: by_commit)
        interrupt(out)
    assert is_resumed(out)


def test_scratch_files_are_beside_the_output_and_need_no_holes(hub, tmp_path, out, monkeypatch):
    source = write_model(tmp_path / "source", "qwen3_moe", **EXPERTS | {"num_hidden_layers": 16})
    hub.publish("org/model", source)
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    sizes = []
    load = mx.load

    def measuring(file, *arguments, **options):
        assert Path(file).is_relative_to(tmp_path / ".out.mlxq")
        if ".mlxq/scratch/" in str(file):
            sizes.append(os.stat(file).st_size)
        return load(file, *arguments, **options)

    monkeypatch.setattr(mx, "load", measuring)
    stream(out)
    assert 0 < max(sizes) < (source / WEIGHTS).stat().st_size / 8
    assert not [*temporary.iterdir()] and not (tmp_path / ".out.mlxq").exists()
