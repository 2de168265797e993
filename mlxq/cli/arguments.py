"""Every command's flags. Their values are checked by the code that uses them."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from mlxq import __version__
from mlxq.runtime import OptionError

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
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of tokens, as 32768 or 32k")
    return int(match[1]) * (1024 if match[2] else 1)


def _model_access(parser: Any, runs_code: bool = True) -> None:
    parser.add_argument("--revision", metavar="R", help="the Hub branch, tag or commit")
    if runs_code:
        _switch(parser, "--trust-remote-code", help="let the model's own Python files run")


def _tasks(parser: Any) -> None:
    tasks = "score on these tasks of lm-evaluation-harness too, by name or YAML file"
    parser.add_argument("--tasks", metavar="NAME,...", help=tasks)
    parser.add_argument("--task-limit", type=int, metavar="N", help="the most items of each task")


def _publishing(parser: Any) -> None:
    _switch(parser, "--private", help="keep the upload private, whatever its source is")
    _switch(parser, "--public", help="make it public (default: only if its source is)")
    _switch(parser, "--create-pr", help="open a pull request")
    _switch(parser, "--force", help="upload a model whose check failed or could not run")
    add = parser.add_argument
    add("--text", metavar="FILE", help="what to score on for the card (default: built-in text)")
    add("--data", metavar="PATH", help="the same for a folder of images or audio, or queries")
    _tasks(parser)


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help=_MODEL)
    parser.add_argument("--hf-path", "--model", metavar="SOURCE", help="the same, as a flag")
    add = parser.add_argument_group("size").add_argument
    add("--fit", metavar="MEMORY", help="the best model for a Mac of this memory: 16GB, or auto")
    add("--context", type=_tokens, metavar="N", help="the tokens that must fit too (default: 8192)")
    add("--kv-bits", type=int, metavar="N", help="plan for a KV cache of so many bits")
    step = "plan for reading the prompt in steps of N tokens (default: 2048)"
    add("--prefill-step-size", type=_tokens, metavar="N", help=step)
    widths = "2, 3, 4 (default), 5, 6, 8 or 16; several, as 3,4,6,8, give a checkpoint each"
    add("--bits", "--q-bits", type=_widths, metavar="N", help=widths)
    add("--group-size", "--q-group-size", type=int, metavar="N", help="32, 64 (default) or 128")
    add("--mode", "--q-mode", metavar="M", help="affine (default), mxfp4, nvfp4 or mxfp8")
    rule = "PATTERN=BITS[:GROUP]|none"
    per_layer = "another precision for matching layers; repeatable, and the last match wins"
    add("--layer", dest="layers", action="append", default=[], metavar=rule, help=per_layer)
    add("--quant-predicate", metavar="NAME", help="one of mlx-lm's mixed recipes, as mixed_4_6")
    add("--target-bpw", type=float, metavar="X", help="choose each layer's scheme for this size")
    add("--max-size", metavar="SIZE", help="the same for the whole folder's size, such as 5GB")
    add("--recipe", metavar="FILE", help="replay a saved or edited plan")
    add("--dtype", metavar="T", help="float16, bfloat16 or float32, for all that stays float")

    group = parser.add_argument_group("method")
    add = group.add_argument
    add("--method", metavar="M", help="rtn (stock), imatrix (default), gptq, or learned (best)")
    add("--calibration", metavar="PATH", help="your own texts or chats, or images or audio")
    add("--calibration-tokens", type=int, metavar="N", help="how many tokens to calibrate on")
    _switch(group, "--distill", help="then tune scales, biases and norms against the source")
    add("--distill-tokens", type=int, metavar="N", help="how many tokens to tune on")
    add("--statistics", metavar="FILE", help="keep what calibration learns here, and reuse it")
    add("--seed", type=int, metavar="N", help="for sampled text (default: 0)")

    group = parser.add_argument_group("source")
    group.add_argument("--adapter", metavar="DIR", help="a LoRA adapter to merge in first")
    _model_access(group)
    _switch(group, "--requantize", help="accept a source that is quantized already")
    _switch(group, "--dequantize", "-d", help="write a quantized source as floats")
    stream = "hold only part of a Hub source on disk (default: if it does not fit)"
    group.add_argument("--stream", action=argparse.BooleanOptionalAction, help=stream)
    draft = "keep the draft head for speculative decoding (default: where mlx-vlm runs it)"
    group.add_argument("--draft", action=argparse.BooleanOptionalAction, help=draft)
    _switch(group, "--text-only", help="leave out the vision and audio towers")
    unplaced = "leave out matching tensors that the architecture has no place for; repeatable"
    group.add_argument("--drop", action="append", default=[], metavar="PATTERN", help=unplaced)
    _switch(group, "--quantize", "-q", help="as in mlx_lm.convert; needed only with its flag names")

    group = parser.add_argument_group("output")
    add = group.add_argument
    add("-o", "--output", metavar="DIR", help="by default ./NAME-4bit")
    add("--mlx-path", metavar="DIR", help="the same, as mlx_lm.convert spells it")
    _switch(group, "--overwrite", help="replace a checkpoint that is there")
    _switch(group, "--dry-run", help="print the plan and the size; download no weights")
    check = "end with a short KL check (default: on, except for rtn)"
    add("--check", action=argparse.BooleanOptionalAction, help=check)
    _switch(group, "--exact-errors", help="measure layer errors on all rows, not on a sample")
    _switch(group, "--verbose", "-v", help="print every layer and every dropped tensor")
    add("--base-model", metavar="ID", help="the Hub id that the card names, for a local source")

    group = parser.add_argument_group("upload")
    group.add_argument("--upload-repo", metavar="ID", help="upload the result to this Hub repo")
    _publishing(group)


def _evaluate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=_MODEL)
    add("checkpoints", nargs="+", metavar="CHECKPOINT", help="any MLX checkpoint made from it")
    add("--text", metavar="FILE", help="what to score on (default: built-in text)")
    add("--data", metavar="PATH", help="the same for a folder of images or audio, or queries")
    add("--windows", type=int, metavar="N", help="spread evenly over the text (default: 8)")
    add("--length", type=int, metavar="N", help="tokens in a window (default: 512)")
    _switch(parser, "--probes", help="try stopping, tool calls, reasoning, copying and retrieval")
    add("--kv-bits", type=int, metavar="N", help="run the checkpoints with a quantized KV cache")
    _tasks(parser)
    _switch(parser, "--json", help="print one JSON object for each checkpoint")
    add("--plot", type=Path, metavar="FILE", help="draw KL against size, as .png or .svg")
    _model_access(parser)


def _inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help=_MODEL)
    _switch(parser, "--json", help="print one JSON object for each tensor")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw error by layer and depth")
    _model_access(parser, runs_code=False)


def _generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help=_MODEL)
    add("words", nargs="?", metavar="PROMPT")
    add("--prompt", "-p", help="the same, as a flag")
    add("--max-tokens", type=int, default=128, metavar="N", help="default: 128")
    add("--temperature", "--temp", type=float, default=0.0, metavar="T", help="default: 0")
    _switch(parser, "--raw", help="do not apply the chat template")
    _model_access(parser)


def _upload(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a checkpoint")
    parser.add_argument("repo_id", metavar="REPO_ID", help="such as you/model-4bit")
    _switch(parser, "--dry-run", help="print what would change and who could see it")
    _publishing(parser)
    parser.add_argument("--source", help="the model that it came from, to evaluate it for the card")
    _switch(parser, "--trust-remote-code", help="let that model's own Python files run")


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
