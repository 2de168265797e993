import re

import pytest

from mlxq.cli.arguments import parse
from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"SOURCE": tiny("llama")}
    for example in examples(page):
        exec(example, scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_flag_of_convert_is_documented(capsys):
    with pytest.raises(SystemExit):
        parse(["convert", "--help"])
    flags = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    documented = set(re.findall(r"--[\w-]+", (ROOT / "docs/convert.md").read_text()))
    assert len(flags) > 20 and flags - documented == {"--quantize"}
