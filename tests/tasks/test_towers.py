"""Tiny vision-language models, with and without mlx-vlm."""

import re
from functools import partial

import mlx.core as mx
import pytest
from mlx_vlm import utils

import mlxq
from mlxq import MlxqWarning, SourceError, convert_model, evaluate_models
from mlxq.model.arch import multimodal
from tests.support.models import (
    FAMILIES,
    TOKENS,
    assert_same_tensors,
    change_config,
    config_of,
    kl,
    other_warnings,
    stock_kl,
    tensors_of,
)
from tests.support.published import varied, write
from tests.support.vision_models import CONFIGS, write_vlm

GLM_TOWER = {"model_type": "glm4v", "depth": 1, "num_heads": 2, "patch_size": 14}
GLM_TOWER |= {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 128}


def logits(folder):
    model = utils.load_model(folder)
    model.set_dtype(mx.float32)
    return model(TOKENS, pixel_values=None, mask=None).logits


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("options", [{}, {"method": "gptq", "calibration_tokens": 256}], ids=str)
def test_the_tower_stays_float_and_stock_mlx_vlm_loads_it(tmp_path, out, family, options):
    report = convert_model(source := write_vlm(tmp_path / "vlm", family), out, bits=8, **options)
    assert all(x.quantized == x.path.startswith("language_model") for x in report.layers)
    assert report.layers_kept and not other_warnings(report)
    assert kl(logits(source), logits(out)) < 0.01


def test_the_tower_is_quantized_when_asked(tmp_path, out):
    report = convert_model(write_vlm(tmp_path / "vlm", "llava"), out, layers=["vision_tower=8"])
    assert {x.scheme for x in report.layers if "vision_tower" in x.path} == {"8-bit/64"}
    assert mx.isfinite(logits(out)).all()


def test_without_the_extra_a_tower_goes_only_when_asked(tmp_path, out, request):
    source = write_vlm(tmp_path / "vlm", "gemma3")
    with_extra = convert_model(source, tmp_path / "with", 8, text_only=True).output
    request.getfixturevalue("without_mlx_vlm")
    for attempt in (partial(convert_model, source, out), partial(mlxq.load, source)):
        with pytest.raises(SourceError, match=r"vision_tower.*mlxq\[vlm\].*--text-only"):
            attempt()
    convert_model(source, out, 8, text_only=True)
    assert_same_tensors(out, with_extra)
    with pytest.warns(MlxqWarning, match="Not all of the model is used.*tower"):
        assert evaluate_models(source, out, windows=1, length=16)[0].kl < 0.01
    change_config(source, model_type="bert")
    with pytest.raises(SourceError, match=r"mlxq\[vlm\]"):
        convert_model(source, tmp_path / "other")


@pytest.mark.parametrize("family", ["gemma3", "llava"])
def test_text_only_gives_the_language_model(tmp_path, out, family):
    source = write_vlm(tmp_path / "vlm", family)
    card = "---\npipeline_tag: image-text-to-text\ntags: [multimodal, chat]\n---\n"
    (source / "README.md").write_text(card)
    report = convert_model(source, out, 8, text_only=True)
    assert (report.task, report.library, other_warnings(report)) == (
        "text-generation",
        "mlx-lm",
        [],
    )
    assert any("vision_tower" in name for name in report.dropped)
    assert all(name.startswith("language_model") for name in tensors_of(out))
    assert "vision_config" not in config_of(out)
    assert stock_kl(source, out) < 0.01
    assert not re.search("image-text|multimodal", (out / "README.md").read_text())
    model, _ = mlxq.load(source, bits=8, text_only=True)
    assert_same_tensors(out, mlxq.save(model, tmp_path / "saved"))


def test_a_tower_that_the_config_does_not_announce_is_not_lost_either(tmp_path, out):
    change_config(source := write_vlm(tmp_path / "vlm", "gemma3"), vision_config=None)
    with pytest.raises(SourceError, match=r"tower.*no stock library.*--text-only"):
        convert_model(source, out, method="rtn")


@pytest.mark.parametrize("config", ["whole", "text", "text_only"])
def test_a_language_model_that_only_mlx_vlm_has_without_its_tower(tmp_path, out, config):
    text = FAMILIES["mistral"] | {
        "model_type": "glm4v_text",
        "partial_rotary_factor": 0.5,
        "eos_token_id": 261,
    }
    text["rope_scaling"] = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    whole = {"model_type": "glm4v", "text_config": text, "vision_config": GLM_TOWER}
    package = utils.get_model_and_args(whole)[0]
    weights = varied(multimodal.MultimodalArchitecture(whole, package).build())
    spoken = {name: array for name, array in weights.items() if name.startswith("language_model")}
    alone = {name.removeprefix("language_model."): array for name, array in spoken.items()}
    forms = {"whole": (whole, spoken), "text": (text, alone), "text_only": (whole, weights)}
    source = write(tmp_path / "source", *forms[config])
    report = convert_model(source, out, 8, text_only=config == "text_only")
    assert (report.task, report.library) == ("text-generation", "mlx-vlm")
    assert set(report.dropped) == (weights.keys() - spoken if config == "text_only" else set())
    assert report.settings["method"] == "imatrix" and report.check
    assert kl(logits(write(tmp_path / "whole", whole, weights)), logits(out)) < 0.01
