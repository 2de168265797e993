"""The beginnings from which a model writes its own calibration text."""

from mlx_lm.utils import load_tokenizer

from mlxq.calibration.windows import WINDOW, opening_tokens
from mlxq.model.arch.tokenizer import Tokenizer
from tests.support.models import write_model

_TURNS = "{% for message in messages %}<user>{{ message.content }}{% endfor %}<bot>"


def _chats(folder, system_prompt):
    write_model(folder)
    (folder / "chat_template.jinja").write_text(f"<system>{system_prompt}{_TURNS}")
    stock = load_tokenizer(folder)
    openings = opening_tokens(Tokenizer(stock, {}, context_length=2048))
    texts = [stock.decode(opening) for opening in openings]
    return [(x, text) for x, text in zip(openings, texts, strict=True) if "<bot>" in text]


def test_a_long_system_prompt_leaves_room_for_the_questions(tmp_path):
    whole = _chats(tmp_path / "short", "")
    cut = _chats(tmp_path / "long", "Think at length. " * 40)

    assert len({tuple(opening[:WINDOW]) for opening, _ in cut}) == len(whole) > 1
    for (_, expected), (_, text) in zip(whole, cut, strict=True):
        assert text.startswith("<sys")
        assert text.endswith(expected.removeprefix("<system>"))


def test_a_short_system_prompt_stays_whole(tmp_path):
    prompt = "You are a helpful assistant, made for tests."
    chats = _chats(tmp_path / "model", prompt)

    assert chats
    assert all(text.startswith(f"<system>{prompt}<user>") for _, text in chats)
