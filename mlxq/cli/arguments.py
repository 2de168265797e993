"""The flags of every command. The code that uses a value validates it."""

import argparse
import re
import shlex
from collections.abc import Callable, Sequence
from copy import copy
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from mlxq import __version__
from mlxq.conversion.options import OPTIONS, ConvertOptions
from mlxq.runtime import OptionError
from mlxq.runtime.commands import flag

_MODEL = "a folder, a Hub id or a Hub URL"


_EXAMPLES = """\
examples:
  mlxq convert HuggingFaceTB/SmolLM3-3B                    # 4 bits
  mlxq convert HuggingFaceTB/SmolLM3-3B --fit 16GB         # for that Mac
  mlxq convert HuggingFaceTB/SmolLM3-3B --best             # the least loss
  mlxq convert ./my-model --bits 4,5.5bpw,8 -o family --upload-repo you/model"""
# What `mlxq convert --help` lists.
_COMMON = (
    *("help", "help_all", "source", "output", "bits", "fit", "context", "group_size", "best"),
    *("calibration", "adapter", "dry_run", "overwrite", "upload_repo", "verbose", "json"),
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation would stop working as soon as a new flag shared it.
        super().__init__(**settings, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; see `{self.prog} --help`")

    def refuse_unknown(self, arguments: Sequence[str]) -> NoReturn:
        typed = next((x for x in arguments if x.startswith("-")), "").partition("=")[0]
        flags = [flag for action in self._actions for flag in action.option_strings]
        spelt = "--" + typed.lstrip("-").replace("_", "-").lower()
        near = [x for x in flags if x.startswith(spelt)][:1] or get_close_matches(spelt, flags, n=1)
        advice = f" (did you mean {near[0]}?)" if typed and near else ""
        self.error(f"unrecognized arguments: {shlex.join(arguments)}{advice}")


class _ShortHelp(argparse.Action):
    """Prints only the common options, without their other spellings."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        short = argparse.ArgumentParser(
            usage=parser.usage,
            description=parser.description,
            formatter_class=parser.formatter_class,
            add_help=False,
        )
        actions = {action.dest: action for action in parser._actions}
        for name in _COMMON:
            action = copy(actions[name])
            action.option_strings = [x for x in action.option_strings if not x.startswith("--q-")]
            short._add_action(action)
        short.print_help()
        parser.exit()


def _switch(parser: Any, *flags: str, help: str) -> None:
    parser.add_argument(*flags, action="store_true", help=help)


def _sizes(text: str) -> str | list[str]:
    """`size_options` checks each entry. A comma makes a family, even of one size."""
    return text.removesuffix(",").split(",") if "," in text else text


def _tokens(text: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(k?)\s*", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of tokens, such as 32768 or 32k")
    return int(match[1]) * (1024 if match[2] else 1)


def _value_parser(name: str) -> Callable[[str], Any]:
    if name == "bits":
        return _sizes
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
    parser.usage = "mlxq convert SOURCE [options]"
    parser.description = f"{parser.description}\n\n{_EXAMPLES}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    hidden: dict[str, Any] = {"nargs": 0, "default": argparse.SUPPRESS}
    parser.add_argument("-h", "--help", action=_ShortHelp, help="show these options", **hidden)
    parser.add_argument("--help-all", action="help", help="show every option")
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
    _switch(groups["output"], "--verbose", "-v", help="add each layer's error, and the versions")
    _switch(groups["output"], "--json", help="print one JSON object for each size instead")


def _evaluate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=_MODEL)
    add(
        "checkpoints",
        nargs="+",
        metavar="CHECKPOINT",
        help="an MLX checkpoint, or a family's folder",
    )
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
    parser.add_argument("folder", metavar="DIR", help="a checkpoint, or a family's folder")
    parser.add_argument(
        "repo_id", metavar="REPO_ID", help="such as you/model-4bit, or you/model for a family"
    )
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
        has_own_help = add_flags is _convert
        add_flags(
            commands.add_parser(name, help=summary, description=summary, add_help=not has_own_help)
        )
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        commands.choices[arguments.command].refuse_unknown(unknown)
    return vars(arguments)
