"""A result opens as its user will open it, or it is not written."""

import copy
import json
from contextlib import suppress

import mlx_lm
import mlx_vlm
import pytest
from transformers import AutoConfig, AutoTokenizer

import mlxq
from mlxq import MlxqWarning, QuantizationError, convert_model
from mlxq.cli.main import main
from mlxq.model.arch import config as configs
from mlxq.model.arch.multimodal import MultimodalArchitecture, vlm_package
from mlxq.source.binding import bind_model
from mlxq.source.opening import open_model
from tests.support.encoders import write_gemma, write_reranker
from tests.support.models import change_config
from tests.support.published import write_gemma4
from tests.support.speech_models import write_whisper
from tests.support.vision_models import write_seeing, write_vlm


def test_the_summary_and_the_report_say_what_opened(llama, tmp_path, out, capsys):
    assert main(["convert", str(llama), "-o", str(out), "--method=rtn", "--verbose"]) == 0
    assert "with its tokenizer and chat template" in capsys.readouterr().out
    assert mlxq.Report.load(out).opened == ["tokenizer", "chat template"]
    report = convert_model(write_seeing(tmp_path / "vlm"), tmp_path / "seeing", method="rtn")
    assert report.opened == ["tokenizer", "processor", "chat template"]
    (llama / "tokenizer.json").unlink()
    assert main(["convert", str(llama), "-o", str(tmp_path / "bare"), "--method=rtn"]) == 0
    assert "without a tokenizer" in capsys.readouterr().out


def test_gemma4_with_its_tower_opens_in_both_libraries(tmp_path, out):
    convert_model(write_gemma4(tmp_path / "source"), out)
    assert mlx_lm.load(str(out))[1].encode("the") and mlx_vlm.load(str(out))[0].vision_tower


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "gemma4_unified", "lfm3", "qwen3_5", "llava"])
def test_transformers_reads_the_same_rope_from_a_repaired_config(kind):
    def rope(config):
        return (
            AutoConfig.for_model(**json.loads(json.dumps(config))).get_text_config().rope_parameters
        )

    saved = json.loads(AutoConfig.for_model(kind).to_json_string(use_diff=False))
    assert rope(MultimodalArchitecture(saved, vlm_package(saved)).config) == rope(saved)


def test_a_config_of_ours_that_transformers_rejects_is_caught(llama, out, monkeypatch):
    usual, spoilt = configs.for_output, {"attention_dropout": "none"}
    monkeypatch.setattr(configs, "for_output", lambda *arguments: usual(*arguments) | spoilt)
    with pytest.raises(QuantizationError, match=r"would not open.*attention_dropout"):
        convert_model(llama, out, method="rtn")
    assert not out.exists()


@pytest.mark.parametrize(
    ("write", "name", "content"),
    [
        (None, "tokenizer.json", "{}"),
        (None, "chat_template.jinja", "{% for m in messages %}"),
        (None, "chat_template.jinja", "{{ no_such_function() }}"),
        (write_seeing, "chat_template.jinja", "{{ messages | no_such_filter }}"),
        (write_seeing, "preprocessor_config.json", '{"patch_size": '),
        (write_gemma, "tokenizer.json", "{}"),
        (write_reranker, "tokenizer.json", "{}"),
        (write_whisper, "preprocessor_config.json", '{"feature_size": "many"}'),
    ],
)
def test_a_result_that_would_not_open_is_not_written(llama, tmp_path, out, write, name, content):
    source = write(tmp_path / "source") if write else llama
    (source / name).write_text(content)
    with pytest.raises(mlxq.MlxqError, match=rf"would not open the result of {source}|{name}"):
        convert_model(source, out, method="rtn")
    assert not list(tmp_path.glob("*out*"))


def test_files_saved_with_a_byte_order_mark_give_the_same_result(tiny, llama, out):
    names = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    for name in names:
        (llama / name).write_text((llama / name).read_text("utf-8"), "utf-8-sig")
    assert convert_model(llama, out).opened == ["tokenizer", "chat template"]
    assert all((out / name).read_bytes() == (tiny("llama") / name).read_bytes() for name in names)


def test_a_processor_that_is_missing_is_not_claimed(tmp_path, out):
    report = convert_model(write_vlm(tmp_path / "vlm", "llava"), out, method="rtn")
    assert "processor" not in report.opened and "needs a processor" in str(report.notes)


def test_nor_is_a_tokenizer_in_its_place(tmp_path, out, monkeypatch):
    source = write_seeing(tmp_path / "vlm")
    bare = AutoTokenizer.from_pretrained(source)
    monkeypatch.setattr(mlx_vlm.utils, "load_processor", lambda *_, **__: bare)
    with pytest.raises(QuantizationError, match="would take no image"):
        convert_model(source, out, method="rtn")


def test_a_failure_to_open_is_found_before_long_work_and_in_saving(llama, out):
    class Stages(mlxq.Progress):
        def stage(self, name, total):
            assert name != "Quantizing"

    (llama / "chat_template.jinja").write_text("{% if %}")
    with pytest.raises(QuantizationError, match="would not open"):
        convert_model(llama, out, progress=Stages())
    with pytest.raises(QuantizationError, match="would not open"):
        mlxq.save(mlxq.load(llama)[0], out)


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('name the languages') }}",
        "{{ messages[0].content[0].text + '!' }}",
        "{% for part in messages[0].content %}{{ part.text }}{% endfor %}",
    ],
)
def test_a_template_that_takes_other_messages_is_not_called_verified(llama, out, template):
    (llama / "chat_template.jinja").write_text(template)
    with pytest.warns(MlxqWarning, match="its chat template (rejects|leaves out)"):
        assert convert_model(llama, out, method="rtn").opened == ["tokenizer"]


def test_a_tokenizers_own_code_runs_only_when_trusted(llama, tmp_path, out):
    marker = tmp_path / "ran"
    (llama / "own_words.py").write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "from transformers import PreTrainedTokenizerFast\n"
        "class Words(PreTrainedTokenizerFast): pass\n"
    )
    settings = {
        "tokenizer_class": "Words",
        "auto_map": {"AutoTokenizer": [None, "own_words.Words"]},
    }
    (llama / "tokenizer_config.json").write_text(json.dumps(settings))
    with suppress(QuantizationError):
        convert_model(llama, tmp_path / "untrusted", method="rtn")
    assert not marker.exists()
    assert convert_model(llama, out, method="rtn", trust_remote_code=True).opened
    assert marker.exists()


def test_binding_changes_nothing_in_the_opened_source(llama):
    change_config(llama, tie_word_embeddings=None)
    opened = open_model(llama, mlxq.Progress())
    before = copy.deepcopy(opened.architecture.config)
    assert bind_model(opened, mlxq.Progress()).architecture.config["tie_word_embeddings"] is True
    assert opened.architecture.config == before
