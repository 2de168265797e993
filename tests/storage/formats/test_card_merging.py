"""Whatever a person does to a card, their lines stay and mlxq's old ones go."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxq import SourceError
from mlxq.storage.formats.cards.card import Card
from mlxq.storage.formats.cards.merging import with_edits

# These repeat lines of the generated text.
PERSONAL = st.sampled_from(["Mine.", "## Use", "```", "```python", "- figure: 7", ""])
EDITS = st.lists(st.tuples(st.integers(0, 99), st.none() | PERSONAL), max_size=8)


def generated(figure):
    body = (
        f"# Title\n\n## Quality\n\n- fixed\n- figure: {figure}\n\n## Use\n\n```python\nrun()\n```"
    )
    return Card.signed(f"---\nlibrary_name: mlx\nsize: {figure}\n---\n\n{body}")


def edited(card, edits):
    """Each edit inserts a line into the body, or deletes one that is not the signature."""
    front_matter, _, body = card.text.rpartition("---\n")
    lines = body.splitlines()
    for place, line in edits:
        if line is not None:
            lines.insert(place % (len(lines) + 1), line)
        elif not lines[place % len(lines)].startswith("<!--"):
            del lines[place % len(lines)]
    return front_matter + "---\n" + "\n".join(lines) + "\n"


def body_lines(text):
    lines = text.rpartition("---\n")[2].splitlines()
    return [line for line in lines if line and not line.startswith("<!--")]


@given(EDITS)
def test_only_the_figure_changes(edits):
    before = edited(generated(1), edits)
    after = with_edits(generated(2), Card.parse(before)).text
    old, new = body_lines(before), body_lines(after)
    assert [x for x in new if x != "- figure: 2"] == [x for x in old if x != "- figure: 1"]
    assert "- figure: 2" in new or "- figure: 1" not in old
    assert "size: 2\n" in after
    assert body_lines(with_edits(generated(2), Card.parse(after)).text) == new


def test_a_section_that_was_moved_is_still_brought_up_to_date():
    text = generated(1).text.replace("- figure: 1\n", "") + "- figure: 1\n"
    after = with_edits(generated(2), Card.parse(text)).text
    assert after.endswith("- figure: 2\n") and "figure: 1" not in after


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
    new = Card.signed("---\nbase_model: new/model\n---\n\n# Title")
    card = Card.parse(with_edits(new, Card.parse(f"{start}\nMine.")).text)
    assert (card.texts("language"), card.value("base_model")) == (languages, "new/model")
    assert card.text.endswith("Mine.") and ("between rules" in card.text) == ("rules" in start)
