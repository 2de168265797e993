"""`mlxq convert`."""

from typing import Any

from mlxq.api.convert import convert_model
from mlxq.cli.summary import print_dry_run, print_json, print_summary
from mlxq.cli.terminal import TerminalProgress
from mlxq.cli.upload import print_how_to_open
from mlxq.conversion.options import Trait, options_with, with_size
from mlxq.runtime import OptionError
from mlxq.runtime.commands import as_flags, command_line

_SIZE_OPTIONS = options_with(Trait.UNIFORM | Trait.BUDGET | Trait.SIZING)


def _refuse_unclear_size(source: str, options: dict[str, Any]) -> None:
    """Without `-q`, mlx_lm.convert writes floats where mlxq would write 4 bits."""
    if any(options[name] for name in _SIZE_OPTIONS):
        return
    # For these, False is a flag of its own: `--no-check`.
    negatable = ("check", "draft", "probes", "stream")
    given = {k: x for k, x in options.items() if x is not False or k in negatable}
    quantizing_only = options_with(Trait.QUANTIZING)
    of_floats = {name: value for name, value in given.items() if name not in quantizing_only}
    quantizing = command_line("convert", source, "-q", *as_flags(given))
    floats = command_line("convert", source, "--bits", "16", *as_flags(of_floats))
    raise OptionError(
        "without -q, mlx_lm.convert's flags mean a float model, but mlxq quantizes by default; "
        f"to quantize, run `{quantizing}`, and for floats, run `{floats}`"
    )


def run(
    progress: TerminalProgress,
    source: str | None,
    hf_path: str | None,
    mlx_path: str | None,
    quantize: bool,
    verbose: bool,
    json: bool,
    **options: Any,
) -> None:
    sources = {name for name in (source, hf_path) if name is not None}
    if len(sources) != 1:
        raise OptionError("give one source: a folder or a Hub id; see `mlxq convert --help`")
    if quantize and options["dequantize"]:
        raise OptionError("--quantize cannot be combined with --dequantize")
    if mlx_path is not None:
        if options["output"] not in (None, mlx_path):
            raise OptionError("give one output: -o or --mlx-path")
        options["output"] = mlx_path
    source = sources.pop()
    if isinstance(options["bits"], str):
        options = with_size(options | {"bits": None}, options["bits"])
    if not quantize and (hf_path, mlx_path) != (None, None):
        _refuse_unclear_size(source, options)
    result = convert_model(source, progress=progress, distributed=True, **options)
    progress.finish()
    reports = result if isinstance(result, list) else [result]
    if not reports or reports[0].output is None:  # Only the leading rank prints.
        return
    if json:
        print_json(reports)
    elif options["dry_run"]:
        print_dry_run(reports, verbose)
    else:
        print_summary(reports, source, options["trust_remote_code"], verbose)
        print_how_to_open([report.upload for report in reports if report.upload])
