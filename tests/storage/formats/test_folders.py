"""Folders as people really have them."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import save_file

from mlxq import MlxqWarning, SourceError, convert_model
from mlxq.storage.output import shards as writer
from tests.support.models import (
    TOKENS,
    assert_same_tensors,
    change_config,
    change_tensors,
    config_of,
    kl,
    stock_kl,
    stock_model,
    store,
    tensors_of,
    write_model,
)

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def expected(tiny, tmp_path_factory):
    return convert_model(
        tiny("llama"), tmp_path_factory.mktemp("expected") / "out", method="rtn"
    ).output


def rtn(source, out, **options):
    return convert_model(source, out, method="rtn", **options).output


def shard(folder, stem="model", index=True):
    tensors = tensors_of(folder)
    (folder / "model.safetensors").unlink()
    files = {name: f"{stem}-{i % 3 + 1:05d}-of-00003.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        store(folder, {name: tensors[name] for name in files if files[name] == file}, file)
    if index:
        (folder / INDEX).write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    ("stem", "index"), [("model", True), ("model", False), ("weights", True), ("part", False)]
)
def test_shards_give_what_one_file_gives(llama, out, expected, stem, index):
    shard(llama, stem, index)
    assert_same_tensors(rtn(llama, out), expected)


def test_experts_split_across_shards(tiny, tmp_path, out):
    shard(source := shutil.copytree(tiny("mixtral"), tmp_path / "split"))
    assert_same_tensors(rtn(source, out), rtn(tiny("mixtral"), tmp_path / "whole"))


def test_an_output_of_many_shards_loads_in_stock_mlx_lm(llama, out, expected, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 60_000)
    assert_same_tensors(rtn(llama, out), expected)
    weight_map = json.loads((out / INDEX).read_text())["weight_map"]
    assert len(set(weight_map.values())) > 2 and stock_kl(expected, out) == 0
    for name, file in weight_map.items():
        arrays, metadata = mx.load(str(out / file), return_metadata=True)
        assert name in arrays and metadata == {"format": "mlx"}


def test_a_stale_index_beside_a_complete_set(llama, out, expected):
    (llama / INDEX).write_text(
        json.dumps({"weight_map": {"x": "model-00001-of-00002.safetensors"}})
    )
    with pytest.warns(MlxqWarning, match="stale"):
        assert_same_tensors(rtn(llama, out), expected)


DAMAGE = {
    "lacks": lambda file: file.unlink(),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "not a safetensors": lambda file: file.write_bytes(b""),
    "git lfs pull": lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "is a link": lambda file: (file.unlink(), file.symlink_to("gone")),
    "header": lambda file: file.write_bytes((1 << 40).to_bytes(8, "little") + b"{}"),
}


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("remedy", DAMAGE)
def test_a_damaged_shard_is_named_and_nothing_is_written(llama, tmp_path, out, remedy, index):
    shard(llama, index=index)
    DAMAGE[remedy](llama / "model-00002-of-00003.safetensors")
    with pytest.raises(SourceError, match="model-00002-of-00003") as failure:
        convert_model(llama, out)
    assert remedy in str(failure.value) and list(tmp_path.iterdir()) == [llama]


def test_other_copies_of_the_weights_are_left_alone(llama, out, expected):
    for folder in ("original", "onnx"):
        (llama / folder).mkdir()
        store(llama / folder, {"x": mx.ones(2)})
    store(llama, {"x": mx.ones(2)}, "consolidated.safetensors")
    (llama / "pytorch_model.bin").write_bytes(b"pickle")
    assert_same_tensors(rtn(llama, out), expected)
    assert [file.name for file in out.rglob("*.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize("name", ["../other.safetensors", "/other.safetensors"])
def test_an_index_that_points_outside(llama, out, name):
    (llama / INDEX).write_text(json.dumps({"weight_map": {"x": name}}))
    with pytest.raises(SourceError, match="outside the folder"):
        convert_model(llama, out)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["pytorch_model.bin"], "pickled"),
        (["adapter_config.json", "adapter_model.safetensors"], "LoRA adapter"),
    ],
)
def test_what_is_not_a_model_is_called_by_its_name(llama, out, files, message):
    (llama / "model.safetensors").unlink()
    for name in files:
        (llama / name).write_text("{}")
    with pytest.raises(SourceError, match=message):
        convert_model(llama, out)


def test_headers_count_over_the_config(llama, out):
    arrays = {k: np.array(v.astype(mx.float16)) for k, v in tensors_of(llama).items()}
    arrays["model.norm.weight"] = arrays["model.norm.weight"].astype(np.float32)
    name = "model.layers.0.mlp.up_proj.weight"
    reference = stock_model(llama)(TOKENS)
    save_file(
        arrays | {name: arrays[name].astype(np.float64), "steps": np.arange(64)},
        llama / "model.safetensors",
    )
    change_config(llama, torch_dtype="bfloat16")
    report = convert_model(llama, out, bits=8)
    assert report.dropped == ["steps"] and config_of(out)["torch_dtype"] == "float16"
    assert {array.dtype for array in tensors_of(out).values()} == {mx.uint32, mx.float16}
    assert kl(reference, stock_model(out)(TOKENS)) < 2e-3


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("scaling", [None, LLAMA3])
def test_rope_parameters_alone(tmp_path, out, family, scaling):
    source = write_model(tmp_path / "source", family, rope_theta=70.0, rope_scaling=scaling)
    old = rtn(source, tmp_path / "old")
    parameters = {"rope_theta": 70.0, **(scaling or {"rope_type": "default"})}
    change_config(source, rope_theta=None, rope_scaling=None, rope_parameters=parameters)
    assert stock_kl(old, rtn(source, out)) == 0


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_with_no_tie_flag_the_tensors_decide(tiny, tmp_path, out, family):
    change_config(
        source := shutil.copytree(tiny(family), tmp_path / "source"), tie_word_embeddings=None
    )
    assert stock_kl(tiny(family), rtn(source, out, bits=8)) < 2e-3


def test_layer_types_alone(tiny, tmp_path, out):
    source = shutil.copytree(tiny("gemma3_text"), tmp_path / "source")
    change_config(
        source, sliding_window_pattern=None, layer_types=["sliding_attention", "full_attention"]
    )
    assert stock_kl(rtn(tiny("gemma3_text"), tmp_path / "old"), rtn(source, out)) == 0


def test_a_missing_tensor_or_a_wrong_shape_is_named(llama, out):
    change_config(llama, intermediate_size=64)
    with pytest.raises(SourceError, match=r"proj.weight has shape"):
        convert_model(llama, out)
    change_tensors(llama, {"model.norm.weight": None})
    with pytest.raises(SourceError, match=r"lack model\.norm\.weight"):
        convert_model(llama, out)


def as_windows_saves(text):
    return ("\n" + text + "\n\n").replace("\n", "\r\n").encode("utf-8-sig")


def test_a_config_with_a_bom_and_crlf(llama, out, expected):
    (llama / "config.json").write_bytes(as_windows_saves(json.dumps(config_of(llama), indent=1)))
    assert stock_kl(expected, rtn(llama, out)) == 0


CALIBRATION = {
    "text.txt": "The first line.\nAnd then the second, with é.",
    "records.jsonl": '{"text": "Some text."}\n{"messages": [{"role": "user", "content": "Hi"}]}',
}


@pytest.mark.parametrize("name", CALIBRATION)
def test_calibration_with_a_bom_crlf_and_blank_lines(llama, tmp_path, out, name):
    (file := tmp_path / name).write_text(CALIBRATION[name])
    convert_model(llama, tmp_path / "clean", calibration=file, check=False)
    file.write_bytes(as_windows_saves(CALIBRATION[name].replace("\n", "\n\n")))
    convert_model(llama, out, calibration=file, check=False)
    assert_same_tensors(out, tmp_path / "clean")
    convert_model(llama, tmp_path / "built-in", check=False)
    assert stock_kl(out, tmp_path / "built-in") > 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "no text"),
        ("a.txt", "héllo".encode("utf-16"), "save it as UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": }', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', 'line 1 needs "text"'),
        ("a.jsonl", b"[" * 100_000, "nested deeper"),
    ],
    ids=range(5),
)
def test_bad_calibration_files(llama, tmp_path, out, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SourceError, match=message):
        convert_model(llama, out, calibration=tmp_path / name)


def test_a_config_past_the_limits(llama, out):
    (llama / "config.json").write_text('{"a":' * 70 + "1" + "}" * 70)
    with pytest.raises(SourceError, match="limit of 64 levels"):
        convert_model(llama, out)
    with (llama / "config.json").open("w") as file:
        file.truncate(65_000_000)
    with pytest.raises(SourceError, match="over the limit"):
        convert_model(llama, out)


@pytest.mark.parametrize("typed", ["~/llama/", "llama/model.safetensors", "./llama/."])
def test_ways_to_type_a_source(llama, tmp_path, expected, monkeypatch, typed):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    convert_model(typed, method="rtn")
    assert_same_tensors(tmp_path / "llama-4bit", expected)
