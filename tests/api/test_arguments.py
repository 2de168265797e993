"""The interface that an app's author meets."""

import inspect
import json
import logging
from typing import get_type_hints

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlxq
from mlxq.api.keywords import ConvertKeywords
from mlxq.calibration.windows import evaluation_text
from mlxq.conversion.options import OPTIONS, ConvertOptions
from tests.support.models import TOKENS, assert_same_tensors, write_adapter
from tests.support.records import CHATS, jsonl

TEXTS = ["The tide came in over the flats at dusk. " * 9, "A second text, of other words."]


def parameters(model):
    return dict(tree_flatten(model.parameters()))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"bit": 4}, "write bits="),
        ({"q_group_size": 32}, "write group_size="),
        ({"bits": "4"}, "write bits=4"),
        ({"bits": 4.0}, "write bits=4$"),
        ({"bits": 4.5}, "target_bpw=4.5"),
        ({"bits": True}, "whole number"),
        ({"group_size": "64"}, "write group_size=64"),
        ({"trust_remote_code": "false"}, "write trust_remote_code=False"),
        ({"method": 3}, "must be a string"),
        ({"calibration": 3}, "a path or a list"),
    ],
    ids=str,
)
@pytest.mark.parametrize("function", [mlxq.convert_model, mlxq.load])
def test_a_wrong_option_gets_a_message_that_says_what_to_write(function, options, advice):
    with pytest.raises(mlxq.OptionError, match=advice):
        function("nowhere", **options)


def test_so_does_a_width_between_two_on_the_command_line(refused):
    assert "--target-bpw 4.5" in refused("convert", "nowhere", "--bits", "4.5")


def test_the_typed_keywords_match_the_declared_options():
    shown = inspect.signature(mlxq.convert_model).parameters
    declared = get_type_hints(ConvertOptions, localns={"mx": mx})
    assert shown.keys() - {"source", "output", "progress", "distributed"} == declared.keys()
    for name, annotation in ConvertKeywords.__annotations__.items():
        assert annotation in (declared[name], declared[name] | None), name


def test_each_conflict_and_requirement_names_an_option():
    for option in OPTIONS.values():
        assert {*option.conflicts, option.needs or "bits"} <= OPTIONS.keys()


@pytest.mark.parametrize("name", [x for x in mlxq.__all__ if inspect.isfunction(getattr(mlxq, x))])
def test_each_public_function_documents_its_arguments(name):
    function = getattr(mlxq, name)
    names = inspect.signature(function).parameters
    assert not names or "Args:" in function.__doc__
    if name != "load":  # Its options are those of convert_model.
        assert [each for each in names if each not in function.__doc__] == []


def test_numpys_numbers_will_do(tiny, out):
    report = mlxq.convert_model(tiny("llama"), out, np.int64(8), method="rtn", seed=np.int32(1))
    assert mlxq.Report.load(out).settings == report.settings


def test_a_list_calibrates_as_its_file_does(tiny, tmp_path, out):
    source, listed = tiny("llama"), [*TEXTS, *CHATS]
    records = [{"text": text} for text in TEXTS] + [{"messages": chat} for chat in CHATS]
    (file := tmp_path / "data.jsonl").write_bytes(jsonl(records))
    expected = mlxq.convert_model(source, tmp_path / "file", calibration=file, check=False).output
    report = mlxq.convert_model(source, out, calibration=listed, check=False)
    assert_same_tensors(out, expected)
    assert report.settings["calibration"] == "<local>"
    assert_same_tensors(expected, parameters(mlxq.load(source, bits=4, calibration=records)[0]))
    quantized = mlxq.quantize_model(mlxq.load(source)[0], bits=4, calibration=listed)
    assert_same_tensors(expected, parameters(quantized))
    with pytest.raises(mlxq.SourceError, match="the calibration list, item 1 needs"):
        mlxq.load(source, bits=4, calibration=["A text.", 7])


def test_models_in_memory_score_as_their_files_do(tiny, converted, tmp_path):
    (text := tmp_path / "text.txt").write_text(evaluation_text()[:1500])
    source, asked = tiny("llama"), {"text": text, "windows": 2, "length": 40}
    [expected] = mlxq.evaluate_models(source, converted, **asked)
    floats, quantized = mlx_lm.load(str(source)), mlx_lm.load(str(converted))[0]
    before = parameters(quantized)
    for pair in ((source, quantized), (floats, [quantized]), (mlxq.load(source)[0], converted)):
        [found] = mlxq.evaluate_models(*pair, **asked)
        assert found.kl == pytest.approx(expected.kl, rel=1e-3)
        assert found.bpw == pytest.approx(expected.bpw, rel=0.05)
    assert all(array is before[name] for name, array in parameters(quantized).items())
    with pytest.raises(mlxq.OptionError, match=r"as \(model, tokenizer\)"):
        mlxq.evaluate_models(floats[0], quantized)


def test_an_adapter_of_mlx_lms_is_attached_as_it_does(converted, tmp_path):
    model, settings = mlx_lm.load(str(converted))[0], {"rank": 2, "scale": 3.0, "dropout": 0.0}
    linear_to_lora_layers(model, 1, settings)
    trained = {
        k: mx.random.normal(x.shape) / 9 for k, x in parameters(model).items() if "lora" in k
    }
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), trained)
    config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": settings}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    expected = mlx_lm.load(str(converted), adapter_path=str(tmp_path))[0](TOKENS)
    assert mx.array_equal(mlxq.load(converted, adapter_path=tmp_path)[0](TOKENS), expected)
    assert not mx.array_equal(mlxq.load(converted)[0](TOKENS), expected)
    mx.save_safetensors(
        str(tmp_path / "adapters.safetensors"), {f"x{k}": v for k, v in trained.items()}
    )
    with pytest.raises(mlxq.SourceError, match="does not fit"):
        mlxq.load(converted, adapter_path=tmp_path)


def test_an_adapter_of_pefts_is_merged(tiny, tmp_path, out):
    adapter = write_adapter(tmp_path / "adapter")
    mlxq.convert_model(tiny("llama"), out, method="rtn", adapter=adapter)
    model, _ = mlxq.load(tiny("llama"), bits=4, method="rtn", adapter_path=adapter)
    assert_same_tensors(out, parameters(model))


def test_a_lazy_model_is_read_when_it_is_used(converted):
    mx.synchronize()
    before = mx.get_active_memory()
    model, _ = mlxq.load(converted, lazy=True)
    assert mx.get_active_memory() - before < (converted / "model.safetensors").stat().st_size / 4
    assert mx.array_equal(model(TOKENS), mlxq.load(converted)[0](TOKENS))


def test_settings_reach_the_tokenizer(converted):
    _, tokenizer = mlxq.load(converted, tokenizer_config={"model_max_length": 77})
    assert tokenizer.model_max_length == 77


def test_notes_go_to_the_logger_and_nothing_is_printed(llama, out, caplog, capfd):
    with caplog.at_level(logging.INFO, logger="mlxq"):
        report = mlxq.convert_model(llama, out, max_size="1GB", check=False)
    assert report.notes and [x.message for x in caplog.records if x.name == "mlxq"] == report.notes
    assert capfd.readouterr() == ("", "")
