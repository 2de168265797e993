"""`mlxq convert`."""

from typing import Any

from mlxq.api.convert import convert_model
from mlxq.cli.summary import print_planned_sizes, print_report
from mlxq.cli.terminal import TerminalProgress
from mlxq.cli.upload import print_how_to_open
from mlxq.pipeline.options import ConvertOptions, options_for_each
from mlxq.runtime import OptionError


def run(
    progress: TerminalProgress,
    source: str | None,
    hf_path: str | None,
    quantize: bool,
    verbose: bool,
    **options: Any,
) -> None:
    sources = {name for name in (source, hf_path) if name is not None}
    if len(sources) != 1:
        raise OptionError("give one source: a folder or a Hub id; see `mlxq convert --help`")
    if quantize and options["dequantize"]:
        raise OptionError("--quantize cannot be combined with --dequantize")
    source = sources.pop()
    result = convert_model(source, progress=progress, distributed=True, **options)
    progress.finish()
    reports = result if isinstance(result, list) else [result]
    if options["dry_run"] and len(reports) > 1 and not verbose:
        print_planned_sizes(reports)
        return
    given = {name: value for name, value in options.items() if name not in ("output", "bits")}
    each = (
        options_for_each(options["bits"], given)
        if isinstance(result, list)
        else [ConvertOptions(bits=options["bits"], **given)]
    )
    for place, (report, of_size) in enumerate(zip(reports, each, strict=True)):
        if report.output:
            if place:
                print()
            print_report(report, source, of_size, verbose)
    if not options["dry_run"]:
        print_how_to_open([report.upload for report in reports if report.upload])
