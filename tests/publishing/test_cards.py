"""What cards say, here and on the Hub."""

import json
import re
import shlex
import shutil

import mlx.core as mx
import mlx_lm
import pytest
import yaml

from mlxq import (
    MlxqWarning,
    OutputError,
    Report,
    SourceError,
    convert_model,
    evaluate_models,
    upload_model,
)
from mlxq.calibration.windows import built_in_texts, evaluation_text
from mlxq.publishing import card_metrics
from mlxq.quality.probes.comparing import paired_result
from tests.support.commands import ROOT
from tests.support.hub import files_of
from tests.support.models import (
    assert_same_tensors,
    change_config,
    change_tensors,
    tensors_of,
    write_adapter,
)

QUICK = {"method": "rtn", "check": False}
RELEASED_CARD = ROOT / "tests/data/card-0.1.0.md"


def front_matter(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---\n")[1])


def edit(folder, old, new):
    card = (folder / "README.md").read_text()
    assert old in card
    (folder / "README.md").write_text(card.replace(old, new, 1))


def append(folder, text):
    with (folder / "README.md").open("a") as card:
        card.write(text)


def edit_on_hub(hub, old, new):
    assert old in hub.card("me/q")
    hub.repos["me/q"]["README.md"] = hub.card("me/q").replace(old, new, 1).encode()


def test_sizes_go_to_repos_of_their_own_with_evaluations_beside_stocks(
    hub, llama, tmp_path, out, run
):
    run("convert", llama, "-o", out, "--bits", "3, 6", "--upload-repo", "me/q")
    mlx_lm.convert(str(llama), str(stock := tmp_path / "stock"), quantize=True, q_bits=3)
    assert sorted(hub.repos) == ["me/q-3bit", "me/q-6bit"]
    results = evaluate_models(llama, [out / "llama-3bit", out / "llama-6bit", stock])
    for repo, files in hub.repos.items():
        card = hub.card(repo)
        table = card.split("### All sizes")[1]
        assert all(f"{x.kl:.3g} ± {x.kl_stderr:.2g}" in table for x in results)
        assert re.findall(rf"\({hub.url}/(.*?)\)", table) == sorted(hub.repos)
        assert files["mlxq_sizes.png"].startswith(b"\x89PNG") and f'MODEL = "{repo}"' in card
        assert "on 192 tokens: passed\n" in card and "smoke check" not in table
    run("upload", out / "llama-3bit", "me/q-3bit", "--public")
    assert "me/q-6bit" not in hub.card("me/q-3bit"), "its readers cannot see that repo"


def test_a_later_upload_drops_rough_figures_or_measures_them_and_keeps_edits(hub, llama, out, run):
    small, large = convert_model(llama, out, [3, 6])
    append(small.output, "A remark of the author's.")
    run("upload", small.output, "me/q-3bit")
    assert "--source" in run.printed.err
    card = hub.card("me/q-3bit")
    assert "KL" not in card and ".png" not in card and card.endswith("author's.")
    assert "me/q-6bit" not in card
    run("upload", small.output, "me/q-3bit", "--source", llama)
    card = hub.card("me/q-3bit")
    assert f"{Report.load(large.output).evaluation['kl']:.3g} ± " in card
    assert card.endswith("author's.") and card.count("A remark") == 1


@pytest.mark.parametrize(
    "change", ["model.layers.1.self_attn.v_proj.weight", "model.norm.weight", "rope_theta"]
)
def test_figures_are_measured_against_the_true_source_alone(hub, llama, checkpoint, change):
    if change == "rope_theta":
        change_config(checkpoint, rope_theta=10_000.0)
        change_config(llama, rope_theta=500.0)
    else:
        change_tensors(llama, {change: tensors_of(llama)[change] * 1.02})
    with pytest.raises(SourceError, match=f"is not the source.*{change.removesuffix('.weight')}"):
        upload_model(checkpoint, "me/q", source=llama)
    assert not hub.changes() and Report.load(checkpoint).evaluation is None


@pytest.mark.parametrize(
    "options",
    [
        {"exact_errors": True, "dtype": "float16"},
        {"distill": True, "distill_tokens": 512},
        {"bits": 16, "method": None},
    ],
    ids=str,
)
def test_the_true_source_is_recognised(hub, llama, out, options):
    convert_model(llama, out, **QUICK | options)
    upload_model(out, "me/q", source=llama)
    assert "with its standard error" in hub.card("me/q")


def test_no_local_name_is_published(hub, llama, tmp_path, out, run, refused):
    secret = tmp_path / "secret"
    change_config(llama, _name_or_path=str(secret), text_encoder={"path": f"{secret}/clip"})
    settings = json.loads((llama / "tokenizer_config.json").read_text())
    settings |= {"name_or_path": "secret/run", "tokenizer_file": f"{secret}/tokenizer.json"}
    (llama / "tokenizer_config.json").write_text(json.dumps(settings))
    (calibration := tmp_path / "secret-1.txt").write_text(built_in_texts()[0])
    (scored := tmp_path / "secret-2.txt").write_text(evaluation_text()[:1500])
    (recipe := tmp_path / "secret.toml").write_text('version = 1\ndefault = "4:64"\n[layers]')
    command = ["convert", llama, "-o", out, "--calibration", calibration, "--recipe", recipe]
    command += ["--upload-repo=me/q"]
    assert "is the calibration data" in refused(*command, "--text", calibration)
    run(*command, "--text", scored)
    [result] = evaluate_models(llama, out, text=scored)
    assert f"{result.kl:.3g}" in hub.card("me/q") and "publisher's own data" in hub.card("me/q")
    for files in (hub.repos["me/q"], files_of(out)):
        assert [name for name, content in files.items() if b"secret" in content] == []


def test_a_merged_adapter_makes_a_fine_tune_that_is_as_private_as_the_adapter(
    hub, llama, tmp_path, out
):
    hub.publish("org/tiny", llama)
    adapter = write_adapter(tmp_path / "secret")
    convert_model("org/tiny", out, adapter=adapter, upload_repo="me/q", **QUICK)
    assert front_matter(out)["base_model_relation"] == "finetune"
    assert "adapter merged in" in hub.card("me/q") and "secret" not in hub.card("me/q")
    assert hub.access("me/q") == "private"


def test_a_folder_that_says_it_is_a_fine_tune_of_the_base_model_is_labelled_so(llama, out):
    (llama / "README.md").write_text("---\nbase_model: org/tiny\n---\n")
    convert_model(llama, out, base_model="org/tiny", **QUICK)
    assert front_matter(out)["base_model_relation"] == "finetune"


def test_text_from_here_and_from_the_hub_stays_through_new_conversions(hub, llama, checkpoint):
    append(checkpoint, "\n## Intended use\n\nA tpyo.\n\n```python\nlocal()\n```\n")
    upload_model(checkpoint, "me/q")
    edit_on_hub(hub, "## Recipe", "Written on the Hub.\n\n```python\nhub()\n```\n\n## Recipe")
    edit_on_hub(hub, "- mlxq\n", "- mlxq\n- law\nlicense: mit\n")
    edit_on_hub(hub, "local()", "improved()")
    memory = re.search("<!-- mlxq:begin memory.*mlxq:end memory -->\n", hub.card("me/q"), re.DOTALL)
    edit_on_hub(hub, memory[0], "")
    edit(checkpoint, "tpyo", "typo")
    for bits in (8, 6):
        convert_model(llama, checkpoint, bits, overwrite=True, upload_repo="me/q", **QUICK)
        card = hub.card("me/q")
        assert card.endswith("## Intended use\n\nA typo.\n\n```python\nimproved()\n```\n")
        assert "Written on the Hub.\n\n```python\nhub()\n```\n\n<!-- mlxq:begin recipe" in card
        assert re.findall(r"- bits: `(\d)`", card) == [str(bits)] and "## Memory" not in card
        metadata = yaml.safe_load(card.split("---\n")[1])
        assert (metadata["license"], metadata["tags"]) == ("mit", ["mlx", "mlxq", "law"])
    assert "on the Hub" not in (checkpoint / "README.md").read_text()


def test_an_edit_to_outdated_figures_stops_a_conversion_before_it_starts(
    hub, llama, checkpoint, out
):
    upload_model(checkpoint, "me/q")
    edit_on_hub(hub, "## Recipe", "## How I made it")
    upload_model(checkpoint, "me/q")
    assert "## How I made it" in hub.card("me/q")
    with pytest.raises(OutputError, match="recipe section of the card of me/q was edited"):
        convert_model(llama, out, 8, upload_repo="me/q", **QUICK)
    assert not out.exists()
    edit(checkpoint, "## Memory", "## What it needs")
    with pytest.raises(OutputError, match=r"memory section of .*README.md was edited"):
        convert_model(llama, checkpoint, 8, overwrite=True, **QUICK)


def test_text_that_one_folder_sent_survives_an_upload_from_another(hub, checkpoint, tmp_path):
    other = shutil.copytree(checkpoint, tmp_path / "other")
    append(checkpoint, "\nA remark.\n")
    for folder in (checkpoint, other, checkpoint):
        upload_model(folder, "me/q")
        assert hub.card("me/q").count("A remark.") == 1


def test_a_card_that_is_all_a_persons_goes_up_as_it_is(hub, checkpoint):
    for text in ("---\nlicense: mit  # Mine.\n---\n# Mine\n\nOne.", "# Mine\n\nTwo.\n"):
        (checkpoint / "README.md").write_text(text)
        upload_model(checkpoint, "me/q")
        assert hub.card("me/q") == text


def test_a_card_that_a_repo_began_with_stays(hub, checkpoint):
    hub.repos["me/q"] = {"README.md": b"---\nlicense: mit\n---\n\nComing soon.\n"}
    for _ in range(2):
        upload_model(checkpoint, "me/q")
        card = hub.card("me/q")
        assert "license: mit\n" in card and card.count("Coming soon.") == card.count("## Use") == 1


def test_the_card_of_the_first_release_gives_way_but_for_a_persons_text(hub, checkpoint):
    upload_model(checkpoint, "me/q")
    today = hub.card("me/q")
    hub.repos["me/q"]["README.md"] = RELEASED_CARD.read_bytes() + b"\n- Mine.\n"
    upload_model(checkpoint, "me/q")
    assert hub.card("me/q").partition("\n---\n")[2] == today.partition("\n---\n")[2] + "\n- Mine.\n"


def test_a_checkpoint_of_the_first_release_goes_up_without_its_file_names(hub, checkpoint):
    (checkpoint / "mlxq_manifest.json").unlink()
    shutil.copy(RELEASED_CARD, checkpoint / "README.md")
    report = json.loads((checkpoint / "mlxq_report.json").read_text())
    report["settings"]["calibration"] = "tickets.txt"
    (checkpoint / "mlxq_report.json").write_text(json.dumps(report))
    assert "tickets.txt" in RELEASED_CARD.read_text()
    upload_model(checkpoint, "me/q")
    assert [name for name, content in hub.repos["me/q"].items() if b"tickets" in content] == []
    assert 'MODEL = "me/q"' in hub.card("me/q")


def test_a_folder_has_a_base_model_only_if_one_is_given_and_names_stay_text(llama, tmp_path, out):
    source = llama.rename(tmp_path / "<img src=x>`*a*")
    card = (convert_model(source, tmp_path / 'q"\\', method="rtn").output / "README.md").read_text()
    assert "base_model" not in card
    assert "`` <img src=x>`*a* ``" in card and 'MODEL = "q\\"\\\\"' in card
    convert_model(source, out, method="rtn", base_model="org/tiny")
    assert front_matter(out)["base_model"] == "org/tiny"


def test_a_name_stays_text_in_the_table_of_sizes(llama, out):
    source = llama.rename(llama.with_name("a|b](c) <i>`$x$"))
    report = convert_model(source, out, [4, 8], method="rtn")[0]
    rows = (report.output / "README.md").read_text().split("### All sizes\n\n")[1].split("\n")[:4]
    assert len({row.count("|") for row in rows}) == 1
    assert rows[2].startswith("| [`` a¦b](c) <i>`$x$-4bit ``](../a%7Cb%5D%28c%29%20%3Ci%3E")


def test_aliases_cannot_multiply_the_source_card(llama, out):
    words = ", ".join(["*word"] * 2000)
    (llama / "README.md").write_text(f"---\nlanguage: [&word {'x' * 10_000}, {words}]\n---\n")
    with pytest.warns(MlxqWarning, match="README.md.*over the limit"):
        convert_model(llama, out, method="rtn")
    assert (out / "README.md").stat().st_size < 5000


def test_the_card_calls_the_check_a_smoke_check(llama, out):
    convert_model(llama, out)
    [line] = [line for line in (out / "README.md").read_text().splitlines() if "KL" in line]
    assert line.startswith("- Smoke check") and "cannot be compared" in line


def command_on(card):
    return shlex.split(re.search(r"^(`{3,})sh\n(.*?)\n\1$", card, re.DOTALL | re.MULTILINE)[2])


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 3, "group_size": 32, "layers": {"o_proj": 8}, "dtype": "float32"},
        {"target_bpw": 5.0, "group_size": 64, "calibration_tokens": 128},
        {"max_size": "250kB", "method": "rtn"},
    ],
    ids=["uniform", "budget", "folder's size"],
)
def test_the_cards_command_gives_the_same_tensors(llama, tmp_path, out, run, monkeypatch, options):
    (text := tmp_path / "secret.txt").write_text(built_in_texts()[0])
    convert_model(llama, out, calibration=text, check=False, **options)
    card = (out / "README.md").read_text()
    assert "secret" not in card and f"mlx {mx.__version__}" in card
    own_files = {"YOUR_SOURCE": llama, "YOUR_CALIBRATION_DATA": text}
    monkeypatch.chdir(out)
    arguments = [own_files.get(word, word) for word in command_on(card)[1:]]
    if "--recipe" in arguments:  # Rounding by a recipe takes no calibration.
        assert text not in arguments
    run(*arguments, "-o", tmp_path / "again", "--no-check")
    assert_same_tensors(out, tmp_path / "again")


def test_a_card_leads_with_what_a_stranger_chooses_by(hub, llama, out, monkeypatch):
    """A random model passes no probe, so these results are given."""
    passed = paired_result([True] * 20, [True] * 19 + [False])
    failed = paired_result([True] * 20, [True] * 8 + [False] * 12)
    results = [{"stop": x, "reasoning": {"not_applicable": "it is mute"}} for x in (passed, failed)]
    monkeypatch.setattr(card_metrics, "_probes", lambda *_: results)
    metrics = convert_model(llama, out, upload_repo="me/q").evaluation
    card = hub.card("me/q")
    stock = metrics["stock"]
    in_order = [
        "It runs on any Apple-silicon Mac",
        f"| 100% | {metrics['top1']:.1%} | {stock['top1']:.1%} |",
        f"| {metrics['source_ppl']:.2f} | {metrics['ppl']:.2f} | {stock['ppl']:.2f} |",
        "(`stop`) | 20 of 20 | 19 of 20 | 8 of 20, a loss |",
        "Not applicable: `reasoning`, since it is mute.",
        "KL divergence measures",
        "mlxq convert",
    ]
    places = list(map(card.index, in_order))
    assert places == sorted(places) and card.index("KL") == places[-2]


@pytest.mark.parametrize(
    ("gigabytes", "expected"),
    [
        ((2, 3, 5), "any Apple-silicon Mac, with a context of 65,536 tokens"),
        ((2, 3, 7), "any Apple-silicon Mac, with a context of 16,384 tokens"),
        ((9, 12, 20), "a Mac of 16 GB or more, with a context of 4,096 tokens"),
    ],
)
def test_the_smallest_mac_is_named_with_the_longest_context_that_it_holds(gigabytes, expected):
    contexts = (4096, 16384, 65536)
    memory = [{"context": n, "bytes": x * 10**9} for n, x in zip(contexts, gigabytes, strict=True)]
    report = Report("m", None, "text-generation", {}, 1, 1, 1, [], [], memory=memory)
    assert report.macs_text == expected
