"""`--stream`, with the real Hub client against a stand-in."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import pytest
from huggingface_hub import hf_hub_download

from mlxq import HubError, Progress, SourceError, convert_model
from mlxq.model.arch import binding
from tests.support.interrupting import Interrupting
from tests.support.models import (
    assert_same_tensors,
    tensors_of,
    with_similar_special_tokens,
    write_model,
)

DEEP = {"num_hidden_layers": 12, "hidden_size": 256, "intermediate_size": 1024}
# Past the header of any file here.
BODY = 20_000


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """One file, and its default conversion."""
    folder = tmp_path_factory.mktemp("deep")
    source = write_model(folder / "source", **DEEP)
    return source, convert_model(source, folder / "local")


def fetched(hub):
    return sum(size for _, _, size in hub.ranges)


def size_of(source):
    return sum(file.stat().st_size for file in source.glob("*.safetensors"))


def measured(report):
    return report.layers, report.check, report.verified


def sharded(source, folder, count):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = sorted(tensors_of(source).items())
    index = {}
    for number in range(count):
        name = f"model-{number + 1:05d}-of-{count:05d}.safetensors"
        mx.save_safetensors(str(folder / name), dict(tensors[number::count]))
        index |= dict.fromkeys(dict(tensors[number::count]), name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def test_one_large_file_is_fetched_about_once_for_the_same_result(hub, deep, out):
    source, local = deep
    hub.publish("org/deep", source)
    heard = []
    progress = type("Listener", (Progress,), {"fetched": lambda _, *pair: heard.append(pair)})()
    report = convert_model("org/deep", out, stream=True, progress=progress)
    assert_same_tensors(out, local.output)
    assert measured(report) == measured(local) and report.verified["source"] > 10
    assert size_of(source) < fetched(hub) < 1.3 * size_of(source)
    assert "model.safetensors" not in hub.downloads()
    assert heard == sorted(heard) and heard[-1][0] >= heard[-1][1] == size_of(source)


def test_a_stream_corrects_special_tokens_as_a_download_does(hub, tmp_path, out):
    source = with_similar_special_tokens(tmp_path / "source", **DEEP)
    template = source / "chat_template.jinja"  # With thoughts, there are two conversations.
    template.write_text("{# <think></think> #}" + template.read_text())
    hub.publish("org/deep", source)
    report = convert_model("org/deep", out, stream=True)
    assert any("special tokens" in note for note in report.notes)
    assert_same_tensors(out, convert_model(source, tmp_path / "local").output)
    assert fetched(hub) < 1.3 * size_of(source)


def test_several_sizes_share_one_fetch_and_the_cache_is_used_and_kept(hub, deep, tmp_path):
    source = sharded(deep[0], tmp_path / "sharded", 4)
    hub.publish("org/deep", source)
    cached = Path(hf_hub_download("org/deep", "model-00002-of-00004.safetensors"))
    _, four = convert_model("org/deep", tmp_path / "sizes", [8, 4], stream=True)
    assert_same_tensors(four.output, deep[1].output)
    assert cached.name not in {name for name, _, _ in hub.ranges}
    assert fetched(hub) < 1.4 * (size_of(source) - cached.stat().st_size)
    assert list(cached.parent.glob("*.safetensors")) == [cached]


@pytest.mark.parametrize("method", ["imatrix", "rtn"])
def test_a_resumed_run_does_not_fetch_the_finished_layers(hub, deep, out, method):
    source, local = deep
    hub.publish("org/deep", source)
    with pytest.raises(KeyboardInterrupt):
        progress = Interrupting(0.85 * local.parameters)
        convert_model("org/deep", out, method=method, stream=True, progress=progress)
    hub.ranges.clear()
    report = convert_model("org/deep", out, method=method, stream=True)
    assert fetched(hub) < 0.55 * size_of(source)
    if method == "imatrix":
        assert_same_tensors(out, local.output)
        assert measured(report) == measured(local)


@pytest.mark.parametrize(
    "options", [{"target_bpw": 5}, {"method": "gptq", "calibration_tokens": 128}], ids=str
)
def test_further_passes_are_announced(hub, tiny, tmp_path, out, options):
    hub.publish("org/moe", tiny("qwen3_moe"))
    report = convert_model("org/moe", out, stream=True, **options)
    assert_same_tensors(out, convert_model(tiny("qwen3_moe"), tmp_path / "local", **options).output)
    assert any("times the source" in note for note in report.notes)


def test_it_is_chosen_when_the_source_does_not_fit(hub, deep, out, monkeypatch):
    hub.publish("org/deep", deep[0])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size_of(deep[0])))
    report = convert_model("org/deep", out, method="rtn")
    assert "streaming it from the Hub" in report.notes[0]
    assert "model.safetensors" not in hub.downloads()


def test_a_source_that_fits_is_downloaded_and_then_needs_no_stream(hub, tiny, tmp_path, out):
    hub.publish("org/model", tiny("llama"))
    convert_model("org/model", tmp_path / "first", method="rtn")
    assert "model.safetensors" in hub.downloads()
    assert (
        "nothing is streamed" in convert_model("org/model", out, method="rtn", stream=True).notes[0]
    )


def test_dropped_connections_and_busy_servers_are_tried_again(hub, tiny, converted, out):
    hub.publish("org/model", tiny("llama"))
    faults = ["429", "cut", "503", "cut", "500"]

    def spoil(offset, part, headers):
        fault = faults.pop() if faults and offset > BODY else None
        if fault == "cut":
            headers["Content_Length"] = len(part)
            return 206, part[: len(part) // 2]
        return (int(fault), b"") if fault else (206, part)

    hub.spoil = spoil
    convert_model("org/model", out, method="rtn", stream=True)
    assert not faults
    assert_same_tensors(out, converted)


@pytest.mark.parametrize("cause", ["short", "from commit", "parts of files"])
def test_a_wrong_reply_is_refused(hub, tiny, out, cause):
    hub.publish("org/model", tiny("llama"))

    def spoil(offset, part, headers):
        if offset < BODY:
            return 206, part
        if cause == "from commit":
            headers["X_Repo_Commit"] = "f" * 40
        return 200 if cause == "parts of files" else 206, part[:-1] if cause == "short" else part

    hub.spoil = spoil
    with pytest.raises(HubError, match=cause):
        convert_model("org/model", out, method="rtn", stream=True)
    assert not out.exists()


def test_the_stock_loader_finds_a_misreading_of_a_stream(hub, deep, out, monkeypatch):
    hub.publish("org/deep", deep[0])
    first, second = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "gate"))
    layouts = binding.layouts

    def swapped(tensors, *rest):
        return layouts(tensors | {first: tensors[second], second: tensors[first]}, *rest)

    monkeypatch.setattr(binding, "layouts", swapped)
    with pytest.raises(SourceError, match="differently from mlx-lm"):
        convert_model("org/deep", out, method="rtn", stream=True)


def test_statistics_of_a_folder_serve_its_stream(hub, tiny, tmp_path, out):
    hub.publish("org/model", tiny("llama"))
    file = tmp_path / "statistics"
    local = convert_model(tiny("llama"), tmp_path / "local", statistics=file)
    report = convert_model("org/model", out, statistics=file, stream=True)
    assert any("Reusing" in note for note in report.notes)
    assert_same_tensors(out, local.output)
    assert sorted(os.listdir(out)) == sorted(os.listdir(local.output))
