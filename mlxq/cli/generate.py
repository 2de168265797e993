"""`mlxq generate`."""

from typing import Any

from mlxq.api.load import generate_text
from mlxq.cli.terminal import TerminalProgress
from mlxq.runtime.errors import OptionError


def run(
    _: TerminalProgress,
    checkpoint: str,
    words: str | None,
    prompt: str | None,
    max_tokens: int,
    temperature: float,
    raw: bool,
    **access: Any,
) -> None:
    if bool(words) == bool(prompt):
        raise OptionError("give one prompt, such as --prompt 'Why is the sky blue?'")
    if max_tokens < 1 or temperature < 0:
        raise OptionError("--max-tokens must be positive, and --temperature not negative")
    asked: dict[str, Any] = {
        "prompt": words or prompt,
        "max_tokens": max_tokens,
        "temperature": temperature,
    }
    for text in generate_text(checkpoint, **access, **asked, chat=not raw):
        print(text, end="", flush=True)
    print()
