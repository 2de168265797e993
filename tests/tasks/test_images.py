"""Tiny vision-language models with their processors, judged by mlx-vlm's own generation."""

import mlx.core as mx
import mlx_lm
import mlx_vlm
import numpy as np
import pytest
from mlx_lm.utils import dequantize_model
from mlx_vlm.utils import prepare_inputs
from PIL import Image

import mlxq
from mlxq import MlxqWarning, OptionError, SourceError, convert_model, evaluate_models
from mlxq.calibration.images import drawn_images, open_image
from mlxq.model.arch.vision import answer_steps
from mlxq.quality.answers import answer_divergences, greedy_answers
from mlxq.runtime import Silence
from mlxq.storage.formats.media import IMAGES, read_media
from tests.support.commands import python
from tests.support.models import assert_same_tensors, kl, other_warnings, tensors_of
from tests.support.opening import bound
from tests.support.vision_models import FAMILIES, write_seeing, write_vlm

TOWER_AT = "vision_tower={}".format


def write_pictures(folder, count=3, seed=0):
    folder.mkdir()
    generator = np.random.default_rng(seed)
    for i in range(count):
        pixels = generator.integers(0, 256, (8, 6 + 3 * i, 3), np.uint8)
        Image.fromarray(pixels).resize((60 + 30 * i, 80)).save(folder / f"{i}.png")
    return folder


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return write_seeing(tmp_path_factory.mktemp("seeing") / "source")


@pytest.fixture
def pictures(tmp_path):
    return write_pictures(tmp_path / "pictures")


def stock(folder):
    model, processor = mlx_vlm.load(str(folder))
    model.set_dtype(mx.float32)
    prompt = mlx_vlm.apply_chat_template(
        processor, model.config, "Describe this picture.", num_images=1
    )
    return dequantize_model(model), processor, prompt


@pytest.mark.parametrize("family", FAMILIES)
def test_streamed_answers_are_those_of_stock_generation(tmp_path, pictures, family):
    opened = bound(source := write_seeing(tmp_path / "source", family), Silence())
    files = read_media(pictures, IMAGES, 9, Silence())
    image_batches = opened.task.image_batches([open_image(file) for file in files])

    def steps(module, image_inputs):
        return answer_steps(opened.architecture, module, image_inputs)

    answers = greedy_answers(opened.model, image_batches, steps, {261}, 6, Silence())
    model, processor, prompt = stock(source)
    for file, answer in zip(files, answers, strict=True):
        stream = mlx_vlm.stream_generate(model, processor, prompt, [str(file.path)], max_tokens=6)
        assert answer and [step.token for step in stream][: len(answer)] == answer


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_tower_is_calibrated_checked_and_scored(tmp_path, family):
    source = write_seeing(tmp_path / "source", family)
    plain = convert_model(source, tmp_path / "plain", 8)
    coarse = convert_model(source, tmp_path / "coarse", 8, layers=[TOWER_AT(2)])
    assert "pictures" not in plain.check and not other_warnings(plain)
    assert coarse.check["image_kl"] > 10 * plain.check["kl"] and "unmeasured" not in coarse.check
    tower = [x for x in coarse.layers if "vision_tower" in x.path and "mlp" in x.path]
    assert tower and all(x.weighted_sqnr_db for x in tower)
    assert "with 2 images" in (coarse.output / "README.md").read_text()
    # On three pictures the ratio is uncertain by a quarter, and moves with the CPU's rounding.
    pictures = write_pictures(tmp_path / "pictures", 12)
    for asked in ({"data": pictures, "windows": 12}, {"windows": 2}):
        results = evaluate_models(source, [plain.output, coarse.output], length=8, **asked)
        assert 0 < 10 * results[0].kl < results[1].kl
    assert results[1].text_kl < 2 * results[0].text_kl


def test_the_figure_is_the_one_that_stock_gives(seeing, tmp_path, out):
    convert_model(seeing, out, 8, method="rtn", layers=[TOWER_AT(2)])
    [picture] = drawn_images(1, 5)
    image_inputs = (opened := bound(seeing, Silence())).task.image_batches([picture])[0]
    logits = []
    for folder in (seeing, out):
        model, processor, prompt = stock(folder)
        inputs = prepare_inputs(processor, [picture.image], prompts=prompt + picture.answer)
        count = 1 + len(processor.tokenizer.encode(picture.answer))
        logits.append(model(mask=inputs.pop("attention_mask"), **inputs).logits[:, -count:])
    models = opened.model, [bound(out, Silence()).model]
    [metrics] = answer_divergences(*models, [image_inputs], Silence())
    assert metrics["kl"] == pytest.approx(kl(*logits), rel=1e-3) and metrics["length"] == count


@pytest.mark.parametrize(
    "options", [{"method": "imatrix"}, {"method": "gptq", "calibration_tokens": 2048}], ids=str
)
def test_a_folder_calibrates_the_tower_on_both_paths(seeing, pictures, tmp_path, out, options):
    asked = {"bits": 8, "layers": ["vision_tower.blocks=3"], **options}
    convert_model(seeing, out, calibration=pictures, **asked)
    others = [
        convert_model(seeing, tmp_path / "drawn", **asked).output,
        convert_model(seeing, tmp_path / "rtn", 8, layers=asked["layers"], method="rtn").output,
    ]
    own, drawn, rtn = evaluate_models(
        seeing, [out, *others], data=write_pictures(tmp_path / "new", 6, 1)
    )
    assert own.kl < rtn.kl and own.kl != drawn.kl
    model = mlxq.quantize_model(mlxq.load(seeing)[0], calibration=pictures, **asked)
    mlxq.save(model, tmp_path / "in-memory")
    assert_same_tensors(out, tmp_path / "in-memory")


def test_the_command_and_the_card(seeing, pictures, out):
    convert_model(seeing, out, method="rtn")
    printed = python(
        "-m", "mlxq", "evaluate", seeing, out, "--data", pictures, "--length", 4
    ).stdout
    assert printed.endswith("3 images\n")
    snippet = (out / "README.md").read_text().split("```python")[1].split("```")[0]
    snippet = snippet.replace("images = []", f"images = [{str(pictures / '0.png')!r}]")
    python("-c", snippet.replace("max_tokens=32", "max_tokens=1"), cwd=out.parent)


def test_text_that_is_given_is_scored_alone_with_a_warning(seeing, tmp_path, pictures, out):
    convert_model(seeing, out, method="rtn", layers=[TOWER_AT(2)])
    (text := tmp_path / "text.txt").write_text("Some words. " * 20)
    with pytest.warns(MlxqWarning, match="text alone.*vision_tower"):
        assert evaluate_models(seeing, out, text=text)[0].image_kl is None
    with pytest.raises(OptionError, match="--text cannot be combined with --data"):
        evaluate_models(seeing, out, text=text, data=pictures)


def test_a_model_without_a_processor_cannot_take_pictures(tmp_path, pictures, out):
    source = write_vlm(tmp_path / "vlm", "llava")
    with pytest.raises(SourceError, match="processor"):
        convert_model(source, out, calibration=pictures)
    with pytest.warns(MlxqWarning, match="tower is not calibrated"):
        convert_model(source, out, layers=[TOWER_AT(8)])
    assert any("vision_tower" in name and "scales" in name for name in tensors_of(out))


def test_no_drawn_picture_is_both_calibrated_and_scored_on():
    first, again, other = (
        [x.image.tobytes() for x in drawn_images(count, seed)[:5]]
        for count, seed in ((5, 0), (6, 0), (5, 1))
    )
    assert first == again and len({*first, *other}) == 10


def test_changing_a_drawn_picture_changes_no_later_one():
    [picture] = drawn_images(1, 0)
    size = picture.image.size
    picture.image.thumbnail((8, 8))
    assert drawn_images(1, 0)[0].image.size == size


def test_a_checkpoint_without_its_tower_is_scored_on_text(seeing, pictures, tmp_path):
    whole, blind = tmp_path / "whole", tmp_path / "blind"
    convert_model(seeing, whole, method="rtn")
    mlx_lm.convert(str(seeing), str(blind), quantize=True)
    with pytest.warns(MlxqWarning, match="blind lacks its source's tower"):
        ours, stocks = evaluate_models(seeing, [whole, blind], windows=2, length=32)
    assert ours.image_kl is stocks.image_kl is None
    assert stocks.kl == pytest.approx(ours.kl, rel=0.05) and ours.kl > 0
    assert stocks.bpw == pytest.approx(4.5, abs=0.3)
    with pytest.warns(MlxqWarning, match="only text"), pytest.raises(SourceError, match="pictures"):
        evaluate_models(seeing, blind, data=pictures)
    assert evaluate_models(blind, whole, windows=2, length=32)[0].kl < 0.05 * ours.kl
