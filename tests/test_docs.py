import re

import pytest

from mlxq.cli.arguments import parse
from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Leave out code in a quotation: the example card loads a repo that does not exist."""
    return re.findall(r"^```python\n(.*?)```", page.read_text(), re.DOTALL | re.MULTILINE)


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


def test_links_to_sections_lead_to_a_heading():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
            text = (page.parent / file if file else page).read_text()
            headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], page


def test_the_files_that_the_developers_page_names_are_there():
    named = re.findall(r"`([a-z_]+/[\w/]+\.py)`", (ROOT / "docs/development.md").read_text())
    paths = [name for name in named if "NAME" not in name]
    assert len(paths) > 30
    assert [x for x in paths if not ((ROOT / x).exists() or (ROOT / "mlxq" / x).exists())] == []


def test_every_progress_stage_is_documented():
    code = "".join(file.read_text() for file in (ROOT / "mlxq").rglob("*.py"))
    stages = set(re.findall(r'\.stage\("([^"]+)"', code))
    documented = set(re.findall(r"`([A-Z][a-z]+ing[\w ]*)`", (ROOT / "docs/python.md").read_text()))
    assert stages == documented


def test_every_flag_of_convert_is_documented(capsys):
    with pytest.raises(SystemExit):
        parse(["convert", "--help-all"])
    flags = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    documented = set(re.findall(r"--[\w-]+", (ROOT / "docs/convert.md").read_text()))
    assert len(flags) > 20 and flags - documented == {"--quantize"}
