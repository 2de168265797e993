"""A family: sizes of any kind, adding to it, and evaluating and uploading its folder."""

import json
import shutil

import pytest

from mlxq import OptionError, OutputError, Report, convert_model, evaluate_models, upload_model
from mlxq.publishing import card_metrics
from mlxq.tasks.generation import Generation
from tests.support.models import assert_same_tensors, change_tensors, tensors_of

QUICK = {"method": "rtn", "check": False}


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in folder.glob("*/*.safetensors")}


def test_each_kind_of_size_gets_what_it_would_get_alone(llama, tmp_path, out):
    reports = convert_model(llama, out, [4, " 5.5BPW", "mxfp4", 16], group_size=32, check=False)
    names = [report.output.name.removeprefix("llama-") for report in reports]
    assert names == ["4bit", "5.5bpw", "mxfp4", "16bit"]
    alone = {"group_size": 32}, {"target_bpw": 5.5, "group_size": 32}, {"mode": "mxfp4"}
    for name, report, options in zip(names, reports, alone, strict=False):
        single = convert_model(llama, tmp_path / name, check=False, **options)
        assert_same_tensors(report.output, single.output)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--bits", "4,04"], "each size once"),
        (["--bits", "5.5bpw,5.50bpw"], "each size once"),
        (["--bits", "4,5.5"], "5.5bpw"),
        (["--bits", "4,,8"], "not a size"),
        (["--bits", "4,q4_k"], "not a size"),
        (["--bits", "nvfp4", "--mode", "mxfp4"], "--mode mxfp4"),
    ],
    ids=str,
)
def test_an_unclear_list_is_refused(llama, refused, flags, cause):
    assert cause in refused("convert", llama, *flags)


def test_a_second_run_keeps_what_is_finished_and_updates_every_table(llama, out, run):
    def sizes(bits):
        lines = run("convert", llama, "-o", out, "--bits", bits, "--method", "rtn", "--json")
        return [json.loads(line) for line in lines.splitlines()]

    sizes("3,4")
    card = out / "llama-3bit/README.md"
    card.write_text(f"{card.read_text()}\nMy own words.\n")
    before = stamps(out)
    rows = sizes("4,8")

    assert [(x["output"], x["was_finished"]) for x in rows] == [
        (str(out / "llama-4bit"), True),
        (str(out / "llama-8bit"), False),
    ]
    assert before.items() <= stamps(out).items() and "My own words." in card.read_text()
    names = ["llama-3bit", "llama-4bit", "llama-8bit"]
    for name in names:
        assert [size["name"] for size in Report.load(out / name).sizes] == names
        assert all(other in (out / name / "README.md").read_text() for other in names)
    files = {file: file.read_bytes() for file in out.glob("*/*")}
    assert all(row["was_finished"] for row in sizes("3,4,8"))
    assert files == {file: file.read_bytes() for file in out.glob("*/*")}


def retrain(source):
    name = "model.layers.1.mlp.up_proj.weight"
    change_tensors(source, {name: 1.5 * tensors_of(source)[name]})
    return {}


def edit_template(source):
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return {}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _: {"group_size": 32}, "other settings"),
        (lambda _: {"calibration": ["Other words entirely. " * 9]}, "other calibration"),
        (retrain, "source has changed"),
        (edit_template, "chat_template.jinja has changed"),
    ],
)
def test_a_size_that_would_come_out_differently_is_not_kept(llama, out, change, cause):
    options = {"calibration": ["Some words to start with. " * 9], "check": False}
    convert_model(llama, out, [4], **options)
    assert convert_model(llama, out, [4], **options)[0].was_finished
    options |= change(llama)
    with pytest.raises(OutputError, match=f"{cause}.*--overwrite"):
        convert_model(llama, out, [4, 8], **options)
    assert not convert_model(llama, out, [4], overwrite=True, **options)[0].was_finished


def test_another_model_of_the_same_name_stays_out_of_the_table(llama, out):
    [earlier] = convert_model(llama, out, [3], **QUICK)
    card = (earlier.output / "README.md").read_text()
    retrain(llama)
    reports = convert_model(llama, out, [4, 8], **QUICK)
    assert len(reports[0].sizes) == 2 and (earlier.output / "README.md").read_text() == card


def test_evaluate_and_upload_take_the_folder(llama, out, hub):
    convert_model(llama, out, [8, "mxfp4"], **QUICK)
    scores = evaluate_models(llama, out, windows=1, length=32)
    assert [x.checkpoint for x in scores] == ["llama-mxfp4", "llama-8bit"]
    urls = upload_model(out, "me/tiny", source=llama, probes=False)
    assert [url.rpartition("/")[2] for url in urls] == ["tiny-mxfp4", "tiny-8bit"]
    assert "me/tiny-mxfp4" in hub.card("me/tiny-8bit") and "KL" in hub.card("me/tiny-8bit")

    shutil.copytree(out / "llama-8bit", out / "other-8bit")
    with pytest.raises(OptionError, match="several models"):
        upload_model(out, "me/tiny")


@pytest.fixture
def measured(monkeypatch):
    """The number of models of each evaluation, and of each run of the probes."""
    counts = {"evaluate": [], "probe": []}
    evaluate, probe = Generation.evaluate, card_metrics._probes

    def evaluating(task, source, models, request):
        counts["evaluate"].append(len(models))
        return evaluate(task, source, models, request)

    def probing(source, models, *rest):
        counts["probe"].append(len(models))
        return probe(source, models, *rest)

    monkeypatch.setattr(Generation, "evaluate", evaluating)
    monkeypatch.setattr(card_metrics, "_probes", probing)
    return counts


def test_an_upload_measures_only_what_is_not_saved(llama, out, hub, run, measured, monkeypatch):
    monkeypatch.setattr(Generation, "default_windows", (2, 32))
    convert_model(llama, out, check=False)
    run("evaluate", llama, out, "--windows", 1)
    assert Report.load(out).evaluation is None
    kl = json.loads(run("evaluate", llama, out, "--json"))["kl"]
    assert Report.load(out).evaluation["kl"] == pytest.approx(kl, rel=1e-4)

    run("upload", out, "me/tiny", "--source", llama, "--no-probes")
    assert measured == {"evaluate": [1, 1, 1], "probe": []}  # The last is stock rounding.
    assert "stock rounding" in hub.card("me/tiny") and "probe" not in hub.card("me/tiny")
    for _ in range(2):
        run("upload", out, "me/tiny", "--source", llama)
    assert measured == {"evaluate": [1, 1, 1], "probe": [2]}


def test_figures_against_another_model_are_not_saved(llama, out, run, monkeypatch):
    monkeypatch.setattr(Generation, "default_windows", (2, 32))
    convert_model(llama, out, **QUICK)
    retrain(llama)
    run("evaluate", llama, out)
    assert Report.load(out).evaluation is None


def test_a_repeated_run_uploads_without_converting_or_measuring_again(llama, out, hub, measured):
    options = {"method": "rtn", "upload_repo": "me/tiny", "probes": False}
    convert_model(llama, out, [4, 8], **options)
    before = stamps(out)
    reports = convert_model(llama, out, [4, "5.5bpw", 8], **options)
    assert before.items() <= stamps(out).items() and measured == {"evaluate": [2, 1], "probe": []}
    assert all(report.url and report.evaluation for report in reports)
    assert "me/tiny-5.5bpw" in hub.card("me/tiny-4bit")
