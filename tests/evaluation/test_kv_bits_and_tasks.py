"""`evaluate --kv-bits` and `--tasks`, judged by stock mlx-lm."""

import json

import mlx.core as mx
import numpy as np
import pytest
import yaml
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_tokenizer

import mlxq
from mlxq.evaluation.task_scores import TaskRequest
from tests.support.models import change_config, kl, stock_model, store, write_model
from tests.support.opening import bound

TEXT = "A heron stood in the weir, and the miller's boy counted sacks."


@pytest.mark.parametrize(("head_dim", "bits"), [(64, 4), (128, 6)])
def test_the_loss_is_that_of_stock_decoding_with_a_quantized_cache(tmp_path, run, head_dim, bits):
    source = write_model(tmp_path / "source", "qwen3", head_dim=head_dim)
    (text := tmp_path / "text.txt").write_text(TEXT)
    flags = ["--text", text, "--windows", 1, "--length", 24, "--kv-bits", bits]
    row = json.loads(run("evaluate", source, source, *flags, "--json"))

    model, tokens = stock_model(source), mx.array([load_tokenizer(source).encode(TEXT)[:24]])
    cache, steps = make_prompt_cache(model), []
    for place in range(24):
        steps.append(model(tokens[:, place : place + 1], cache=cache))
        maybe_quantize_kv_cache(cache, 0, 64, bits)
    expected = kl(model(tokens), mx.concatenate(steps, 1))
    assert (
        row["kv_bits"] == bits
        and row["kl"] == pytest.approx(expected, rel=0.05)
        and expected > 1e-4
    )


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gemma3_text", {"kv_bits": 4}, "cannot run with a quantized KV cache"),
        ("llama", {"kv_bits": 7}, "must be"),
        ("llama", {"kv_bits": 4, "tasks": "arc_easy"}, "cannot be combined"),
        ("llama", {"task_limit": 4}, "needs --tasks"),
        ("llama", {"tasks": "missing.yaml"}, "no such file"),
        ("llama", {"tasks": "MISSING.YAML"}, "no such file"),
        ("llama", {"tasks": " , "}, "needs a name"),
    ],
)
def test_what_cannot_be_scored_is_refused(tiny, family, options, message):
    with pytest.raises(mlxq.OptionError, match=message):
        mlxq.evaluate_models(tiny(family), tiny(family), **options)


def write_task(folder):
    items = [
        {"question": f"{n} and", "choices": ["a", "b", "c"], "label": n % 3} for n in range(12)
    ]
    (folder / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    task = {
        "task": "letters",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(folder / "items.jsonl")},
            "cache_dir": str(folder),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "letters.yaml").write_text(yaml.safe_dump(task))
    return folder / "letters.yaml", items


def test_a_task_file_that_is_not_yaml_is_refused_with_the_cause_and_its_line(llama, tmp_path):
    (task := tmp_path / "letters.yaml").write_text("task: letters\nmetric_list:\n\t- metric: acc\n")
    with pytest.raises(mlxq.SourceError, match=r"cannot start any token.*letters\.yaml.*line 3"):
        mlxq.evaluate_models(llama, llama, tasks=str(task))


def test_a_task_file_is_scored_side_by_side_and_reaches_the_card(hub, llama, tmp_path, out, run):
    (llama / "chat_template.jinja").unlink()
    task, items = write_task(tmp_path)
    printed = run(
        "convert", llama, "-o", out, "--bits", 2, "--upload-repo", "me/q", "--tasks", task
    )
    scores = mlxq.Report.load(out).evaluation["tasks"]["letters"]["acc"]
    encode = load_tokenizer(llama).encode
    for side, folder in (("source", llama), ("checkpoint", out)):
        model, letters = stock_model(folder), mx.array(encode("abc"))
        picks = (model(mx.array([encode(x["question"])]))[0, -1, letters].argmax() for x in items)
        right = [pick.item() == item["label"] for pick, item in zip(picks, items, strict=True)]
        assert scores[side] == pytest.approx(np.mean(right), abs=1e-4)
        assert scores[f"{side}_stderr"] == pytest.approx(np.std(right, ddof=1) / 12**0.5, abs=1e-4)
    shown = f"{scores['checkpoint']:.4g} ± {scores['checkpoint_stderr']:.2g}"
    assert shown in printed and f"| {shown} |" in hub.card("me/q")
    assert str(tmp_path) not in hub.card("me/q") + (out / "mlxq_report.json").read_text()


def test_tasks_score_the_source_as_it_was_converted(tmp_path, out):
    """Stock mlx-lm would give this Llama its default theta, and knows nothing of the adapter."""
    source = write_model(tmp_path / "source")
    change_config(
        source, rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 5}
    )
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"fine_tune_type": "full"}')
    store(adapter, {"model.norm.weight": mx.full(128, 3.0)}, "adapters.safetensors")
    task, _ = write_task(tmp_path)
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_target": TEXT, "doc_to_text": ""}
    settings = yaml.safe_load(task.read_text()) | rolling | {"doc_to_choice": None}
    task.write_text(yaml.safe_dump(settings | {"metric_list": [{"metric": "bits_per_byte"}]}))
    mlxq.convert_model(source, out, bits=16, adapter=adapter)
    opened = bound(source, mlxq.Progress(), adapter=adapter)
    [scores] = TaskRequest.of(str(task), 2).scores(opened, [out], mlxq.Progress())
    figures = scores["letters"]["bits_per_byte"]
    assert figures["source"] == pytest.approx(figures["checkpoint"], rel=1e-4)
