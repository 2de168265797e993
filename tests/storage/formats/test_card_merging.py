"""The user's text in a card survives, and mlxq's outdated text does not."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxq import OutputError, SourceError
from mlxq.storage.formats.cards.card import Card
from mlxq.storage.formats.cards.merging import with_users_text
from tests.support.commands import ROOT

# Some of these repeat lines of the generated text.
OWN_LINES = st.sampled_from(["Mine.", "## Use", "```", "```python", "- figure: 7", ""])
INSERTIONS = st.lists(st.tuples(st.integers(0, 99), OWN_LINES), max_size=8)
OLD_CARDS = ["card-0.1.0.md", "card-1.md"]


def generated(figure):
    sections = {
        "title": "# Title",
        "quality": f"## Quality\n\n- fixed\n- figure: {figure}",
        "use": "## Use\n\n```python\nrun()\n```",
    }
    return Card.generated(f"library_name: mlx\nsize: {figure}\n", sections)


def replaced(text, figure=2):
    return with_users_text(generated(figure), Card.parse(text), "the card").text


def body_lines(text):
    lines = text.rpartition("---\n")[2].splitlines()
    return [line for line in lines if line and not line.startswith("<!--")]


def with_lines(text, insertions, outside_markers):
    front_matter, _, body = text.partition("\n---\n")
    lines = body.splitlines()
    for place, line in insertions:
        places = range(len(lines) + 1)
        if outside_markers:
            is_balanced = [sum(":begin" in x for x in lines[:n]) for n in places]
            places = [n for n in places if is_balanced[n] == sum(":end" in x for x in lines[:n])]
        lines.insert(places[place % len(places)], line)
    return front_matter + "\n---\n" + "\n".join(lines) + "\n"


@given(INSERTIONS)
def test_only_the_figure_changes_around_text_outside_the_markers(insertions):
    before = with_lines(generated(1).text, insertions, outside_markers=True)
    after = replaced(before)
    assert body_lines(after) == [x.replace("figure: 1", "figure: 2") for x in body_lines(before)]
    assert "size: 2\n" in after and replaced(after) == after


@given(INSERTIONS)
def test_text_anywhere_is_kept_or_else_the_update_is_refused(insertions):
    before = with_lines(generated(1).text, insertions, outside_markers=False)
    try:
        after = body_lines(replaced(before))
    except OutputError:
        assert len(insertions) > 1
        return
    assert "- figure: 1" not in after and "- figure: 2" in after
    for _, line in insertions:
        if any(map(str.isalnum, line)):
            assert after.count(line) == body_lines(before).count(line)


def test_an_edited_figure_stays_until_it_is_outdated():
    text = generated(1).text.replace("- fixed", "- reworded")
    assert replaced(text, figure=1) == text
    with pytest.raises(OutputError, match="the quality section of the card was edited"):
        replaced(text)
    emptied = text.replace("## Quality\n\n- reworded\n- figure: 1", "")
    assert replaced(emptied) == generated(2).text


def test_sections_can_be_moved_removed_and_retitled():
    title, quality, _ = generated(1).blocks
    after = replaced(f"{quality}\n{title}".replace("# Title", "# Mine"))
    assert body_lines(after) == ["## Quality", "- fixed", "- figure: 2", "# Mine"]


def test_an_editor_that_reformats_the_text_does_not_edit_it():
    assert replaced(generated(1).text.replace("\n- f", "\n*   f")) == generated(2).text


@pytest.mark.parametrize("name", OLD_CARDS)
@given(st.lists(st.integers(0, 199), max_size=6))
def test_the_users_lines_in_an_earlier_releases_card_survive(name, places):
    text = (ROOT / "tests/data" / name).read_text()
    if name == "card-0.1.0.md":  # Its snippet is recognised only as a whole.
        places = [
            place % text.partition("\n---\n")[2].partition("## Use")[0].count("\n")
            for place in places
        ]
    own = [f"My line {number}." for number in range(len(places))]
    before = with_lines(text, zip(places, own, strict=True), outside_markers=False)
    after = replaced(before)
    assert sorted(x for x in body_lines(after) if x.startswith("My line")) == own
    assert "bits per weight" not in after and "- figure: 2" in after
    assert "mlxq wrote these parts" not in after and replaced(after) == after


@given(
    st.text(st.sampled_from("ab \n#-`"), min_size=1).filter(lambda x: "---" not in x and x.strip())
)
def test_a_card_is_read_and_written_unchanged(text):
    assert Card.parse(text).text == text


def test_metadata_that_is_not_yaml_is_refused():
    with pytest.raises(SourceError, match="not valid YAML"):
        Card.parse("---\ntags: [a\n---\nText")


@pytest.mark.parametrize(
    ("start", "languages"),
    [
        ("---\n{}\n---\n", []),
        ('---\n{"language": [no, en], base_model: old/model}\n---\n', ["no", "en"]),
        ("---\n  language: no\n---\n", ["no"]),
        ("---\nx: &both [no, en]\nlanguage: *both\n---\n", ["no", "en"]),
        ("---\nText between rules.\n---\n", []),
    ],
)
def test_metadata_in_any_style_is_kept(start, languages):
    new = Card.generated("base_model: new/model\n", {"title": "# Title"})
    card = Card.parse(with_users_text(new, Card.parse(f"{start}\nMine."), "").text)
    assert (card.texts("language"), card.value("base_model")) == (languages, "new/model")
    assert card.text.endswith("Mine.") and ("between rules" in card.text) == ("rules" in start)
