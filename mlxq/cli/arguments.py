"""The flags of every command. The code that uses a value validates it."""

import argparse
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from mlxq import __version__
from mlxq.conversion.options import OPTIONS, ConvertOptions
from mlxq.runtime import OptionError
from mlxq.runtime.commands import flag

_MODEL = "a folder, a Hub id or a Hub URL"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation would stop working as soon as a new flag shared it.
        super().__init__(**settings, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; see `{self.prog} --help`")


def _switch(parser: Any, *flags: str, help: str) -> None:
    parser.add_argument(*flags, action="store_true", help=help)


def _widths(text: str) -> int | list[int]:
    if re.fullmatch(r"\s*\d{1,2}\.\d{1,9}\s*", text):
        raise argparse.ArgumentTypeError(
            f"a width is a whole number; for a size between two, write --target-bpw {text.strip()}"
        )
    if not re.fullmatch(r"\s*\d{1,3}(\s*,\s*\d{1,3})*\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or a list such as 3,4,6,8")
    return [int(number) for number in text.split(",")] if "," in text else int(text)


def _tokens(text: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(k?)\s*", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of tokens, such as 32768 or 32k")
    return int(match[1]) * (1024 if match[2] else 1)


def _value_parser(name: str) -> Callable[[str], Any]:
    if name == "bits":
        return _widths
    if OPTIONS[name].metavar == "TOKENS":
        return _tokens
    return {"N": int, "X": float}.get(OPTIONS[name].metavar or "", str)


def _add_options(parser: Any, *names: str) -> None:
    """Add the flags of these conversion options, from their declarations."""
    for name in names:
        option = OPTIONS[name]
        default = getattr(ConvertOptions, name)
        add = partial(parser.add_argument, flag(name), *option.aliases, dest=name)
        if default == ():
            add(
                action="append",
                default=[],
                metavar=option.metavar,
                help=f"{option.help}; repeatable",
            )
        elif option.metavar:
            add(type=_value_parser(name), metavar=option.metavar, help=option.help)
        else:
            action = "store_true" if default is False else argparse.BooleanOptionalAction
            add(action=action, help=option.help)


def _in_group(group: str) -> list[str]:
    return [name for name, option in OPTIONS.items() if option.group == group]


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help=_MODEL)
    parser.add_argument("--hf-path", "--model", metavar="SOURCE", help="the source, as a flag")
    titles = dict.fromkeys(option.group for option in OPTIONS.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    add = groups["output"].add_argument
    add("-o", "--output", metavar="DIR", help="the folder to write (default: ./NAME-4bit)")
    add("--mlx-path", metavar="DIR", help="mlx_lm.convert's name for --output")
    for title, group in groups.items():
        _add_options(group, *_in_group(title))
    quantize = "as in mlx_lm.convert; needed only with its flag names"
    _switch(groups["source"], "--quantize", "-q", help=quantize)
    _switch(groups["output"], "--verbose", "-v", help="print every layer and every dropped tensor")


def _evaluate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=_MODEL)
    add("checkpoints", nargs="+", metavar="CHECKPOINT", help="any MLX checkpoint made from it")
    _add_options(parser, "text", "data")
    windows = "the number of windows to score, spread evenly over the text (default: 8)"
    add("--windows", type=int, metavar="N", help=windows)
    add("--length", type=int, metavar="N", help="the tokens in each window (default: 512)")
    _switch(parser, "--probes", help="test stopping, tool calls, reasoning, copying and retrieval")
    add("--kv-bits", type=int, metavar="N", help="run the checkpoints with an N-bit KV cache")
    _add_options(parser, "tasks", "task_limit")
    _switch(parser, "--json", help="print one JSON object for each checkpoint")
    add("--plot", type=Path, metavar="FILE", help="plot KL against size, as .png or .svg")
    _add_options(parser, "revision", "trust_remote_code")


def _inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help=_MODEL)
    _switch(parser, "--json", help="print one JSON object for each tensor")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot error by layer and depth")
    _add_options(parser, "revision")


def _generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help=_MODEL)
    add("words", nargs="?", metavar="PROMPT")
    add("--prompt", "-p", help="the prompt, as a flag")
    add("--max-tokens", type=int, default=128, metavar="N", help="default: 128")
    add("--temperature", "--temp", type=float, default=0.0, metavar="T", help="default: 0")
    _switch(parser, "--raw", help="do not apply the chat template")
    _add_options(parser, "revision", "trust_remote_code")


def _upload(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a checkpoint")
    parser.add_argument("repo_id", metavar="REPO_ID", help="such as you/model-4bit")
    _switch(parser, "--dry-run", help="print what would change and who could see it")
    _add_options(parser, *(name for name in _in_group("upload") if name != "upload_repo"))
    parser.add_argument("--source", help="the original model, to evaluate against for the card")
    _switch(parser, "--trust-remote-code", help="allow that model's Python files to run")


_COMMANDS = {
    "convert": (_convert, "Quantize a model into a stock MLX checkpoint."),
    "evaluate": (_evaluate, "Measure what checkpoints lost against their source."),
    "inspect": (_inspect, "Show a checkpoint's layers, schemes and sizes."),
    "generate": (_generate, "Try a model with a prompt."),
    "upload": (_upload, "Publish a checkpoint on the Hugging Face Hub."),
}


def parse(argv: Sequence[str] | None) -> dict[str, Any]:
    parser = _Parser(prog="mlxq", description="Quantize models for MLX.")
    parser.add_argument("--version", action="version", version=f"mlxq {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_flags, summary) in _COMMANDS.items():
        add_flags(commands.add_parser(name, help=summary, description=summary))
    return vars(parser.parse_args(argv))
