"""What uploaded cards say of quality."""

import re

import mlx_lm

from mlxq import Report, convert_model, evaluate_models
from tests.support.commands import error_line, python


def mlxq(hub, *arguments, check=True):
    return python("-m", "mlxq", *arguments, env=hub.env, check=check)


def test_sizes_go_to_repos_of_their_own_with_evaluations_beside_stocks(hub, llama, tmp_path, out):
    mlxq(hub, "convert", llama, "-o", out, "--bits", "3, 6", "--upload-repo", "me/q")
    mlx_lm.convert(str(llama), str(stock := tmp_path / "stock"), quantize=True, q_bits=3)
    assert sorted(hub.repos) == ["me/q-3bit", "me/q-6bit"]
    results = evaluate_models(llama, [out / "llama-3bit", out / "llama-6bit", stock])
    for repo, files in hub.repos.items():
        card = files["README.md"].decode()
        table = card.split("### All sizes")[1]
        assert all(f"{x.kl:.3g} ± {x.kl_stderr:.2g}" in table for x in results)
        assert re.findall(rf"\({hub.url}/(.*?)\)", table) == sorted(hub.repos)
        assert files["mlxq_sizes.png"].startswith(b"\x89PNG") and f'MODEL = "{repo}"' in card
        assert "on 192 tokens: passed\n" in card and "smoke check" not in table


def test_a_later_upload_drops_rough_figures_or_measures_them_and_keeps_edits(hub, llama, out):
    small, large = convert_model(llama, out, [3, 6])
    with (small.output / "README.md").open("a") as card:
        card.write("A remark of the author's.")
    assert "--source" in mlxq(hub, "upload", small.output, "me/q-3bit").stderr
    card = hub.repos["me/q-3bit"]["README.md"].decode()
    assert "KL" not in card and ".png" not in card and card.endswith("author's.")
    mlxq(hub, "upload", small.output, "me/q-3bit", "--source", llama)
    card = hub.repos["me/q-3bit"]["README.md"].decode()
    assert f"{Report.load(large.output).evaluation['kl']:.3g} ± " in card and card.endswith(
        "author's."
    )


def test_after_a_failed_upload_the_command_covers_every_size_that_is_left(hub, llama, out):
    hub.faults["POST /api/models/me/q-4bit/commit"] = [403]
    flags = ["--bits=3,4,8", "--method=rtn", "--no-check", "--upload-repo=me/q"]
    line = error_line(mlxq(hub, "convert", llama, "-o", out, *flags, check=False))
    assert re.findall(r"mlxq.upload \S+ (\S+)", line) == ["me/q-4bit", "me/q-8bit"]


def test_a_name_stays_text_in_the_table_of_sizes(llama, out):
    source = llama.rename(llama.with_name("a|b](c) <i>`$x$"))
    report = convert_model(source, out, [4, 8], method="rtn")[0]
    rows = (report.output / "README.md").read_text().split("### All sizes\n\n")[1].split("\n")[:4]
    assert len({row.count("|") for row in rows}) == 1
    assert rows[2].startswith("| [`` a¦b](c) <i>`$x$-4bit ``](../a%7Cb%5D%28c%29%20%3Ci%3E")
