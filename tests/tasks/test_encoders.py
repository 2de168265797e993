"""Rerankers, and embedding models with Dense modules, judged by mlx-vlm's loaders."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import dequantize_model
from mlx_vlm.embedding_loader import load_embedding_model
from mlx_vlm.reranker_loader import load_reranker
from scipy.stats import kendalltau

from mlxq import SourceError, convert_model, evaluate_models
from mlxq.storage.formats.queries import Query, read_queries
from tests.support.encoders import ENCODER, add_module, weights_of, write_gemma, write_reranker
from tests.support.models import FAMILIES, TOKENS, change_config, relative_error, tensors_of
from tests.support.published import write

PASSAGES = ["It rains.", "The sun is out today.", "Bring an umbrella!", "Seven", "in the thin"]


def scores(folder, query):
    model, tokenizer = load_reranker(str(folder))
    model.set_dtype(mx.float32)
    pairs = [{k: mx.array([v]) for k, v in tokenizer(query, text).items()} for text in PASSAGES]
    return np.array([dequantize_model(model)(**pair).logits.item() for pair in pairs])


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "modernbert"])
def test_a_reranker_is_scored_by_its_rankings(tmp_path, out, kind):
    source, queries = (
        write_reranker(tmp_path / "source", kind),
        ["Will it rain?", "How many?", "Sun"],
    )
    lines = [json.dumps({"query": query, "passages": PASSAGES}) for query in queries]
    (file := tmp_path / "queries.jsonl").write_text("\n".join(lines))
    report = convert_model(source, out, 3, calibration=file)
    assert report.task == "text-ranking" and "tau" in report.check and not report.dropped
    assert not [x for x in report.layers if x.quantized and x.shape[0] <= 2]
    metrics = vars(evaluate_models(source, out, data=file)[0])
    pairs = [(scores(source, query), scores(out, query)) for query in queries]
    assert metrics["tau"] == pytest.approx(np.mean([kendalltau(*pair)[0] for pair in pairs]))
    assert metrics["score_error"] == pytest.approx(
        np.mean([abs(a - b - np.mean(a - b)) for a, b in pairs]), rel=0.01
    )


@pytest.mark.parametrize("options", [{"method": "gptq"}, {"target_bpw": 7}], ids=str)
def test_a_reranker_by_other_methods(tmp_path, out, options):
    source = write_reranker(tmp_path / "source")
    own = convert_model(
        source, out, calibration_tokens=2048 if "method" in options else None, **options
    )
    rtn = convert_model(source, tmp_path / "rtn", method="rtn", check=True)
    assert own.check["score_error"] < rtn.check["score_error"]


def test_a_classifier_with_several_labels_is_refused(tmp_path, out):
    change_config(source := write_reranker(tmp_path / "source"), id2label={"0": "no", "1": "yes"})
    with pytest.raises(SourceError, match=r"XForSequenceClassification.*one label"):
        convert_model(source, out)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "q.jsonl",
            '{"query": "Q", "documents": ["a", {"text": "b"}]}\n{"query": "R", "pos": ["c"]}',
        ),
        (
            "q.json",
            '[{"question": "Q", "positive": "a", "negative": "b"}, {"query": "R", "text": "c"}]',
        ),
        ("q.csv", "\ufeffQuery,Passage\r\nQ,a\r\nQ,b\r\nR,c\r\n"),
    ],
)
def test_files_of_queries(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_queries(tmp_path / name, 9) == [Query("Q", ["a", "b", "c"]), Query("R", ["c", "a"])]


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"query": "Q"}', "line 1 needs"), ('{"text": "Short."}', "too short"), ("", "no records")],
)
def test_a_file_without_queries_is_refused(tmp_path, content, cause):
    (tmp_path / "q.jsonl").write_text(content)
    with pytest.raises(SourceError, match=cause):
        read_queries(tmp_path / "q.jsonl", 9)


@pytest.fixture
def gemma(tmp_path):
    return write_gemma(tmp_path / "gemma")


def embedding_error(source, result):
    models = [load_embedding_model(folder) for folder in (source, result)]
    for model in models:
        model.set_dtype(mx.float32)
    return relative_error(*(model(TOKENS).text_embeds for model in models))


def test_dense_modules_move_into_the_main_file(gemma, out):
    report = convert_model(gemma, out, 8)
    assert {"dense.0.scales", "dense.1.scales"} <= tensors_of(out).keys() and not report.dropped
    assert [file.name for file in out.rglob("*.safetensors")] == ["model.safetensors"]
    assert embedding_error(gemma, out) < 0.05 and all(report.verified.values())
    assert report.check["cosine"] > 0.99 and evaluate_models(gemma, out, windows=4)[0].cosine > 0.99
    convert_model(gemma, out, method="rtn", overwrite=True)


def test_a_colbert_keeps_its_projection(tmp_path, out):
    config = FAMILIES["lfm2"] | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}
    weights = weights_of(config | {"embedding_dim": 32}, "lfm2_colbert")
    projection = weights.pop("projection.weight")
    add_module(source := write(tmp_path / "source", config, weights), "1_Dense", projection)
    assert (
        convert_model(source, out, 8).check["cosine"] > 0.99 and embedding_error(source, out) < 0.05
    )


def test_modules_that_the_loader_would_skip_are_refused(gemma, tmp_path, out):
    bert = write(
        tmp_path / "bert", config := ENCODER | {"model_type": "bert"}, weights_of(config, "bert")
    )
    add_module(bert, "2_Dense", mx.ones((64, 64)))
    with pytest.raises(SourceError, match="module 2_Dense, which mlx-vlm's bert lacks"):
        convert_model(bert, out)
    (gemma / "3_Dense/config.json").write_text('{"activation_function": "torch.nn.Tanh"}')
    with pytest.raises(SourceError, match=r"torch\.nn\.Tanh, which mlx-vlm does not apply"):
        convert_model(gemma, out)
    add_module(gemma, "4_LayerNorm")
    with pytest.raises(SourceError, match="module 4_LayerNorm"):
        convert_model(gemma, out)
