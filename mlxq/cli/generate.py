"""`mlxq generate`."""

from typing import Any

from mlxq.cli.terminal import TerminalProgress
from mlxq.runtime import OptionError
from mlxq.runtime.long_work import long_work
from mlxq.toolkit.loading import generate_text


def run(
    _: TerminalProgress, checkpoint: str, words: str | None, prompt: str | None, **options: Any
) -> None:
    if bool(words) == bool(prompt):
        raise OptionError("give one prompt, such as --prompt 'Why is the sky blue?'")
    with long_work():
        for text in generate_text(checkpoint, words or prompt or "", **options):
            print(text, end="", flush=True)
    print()
