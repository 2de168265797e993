"""`mlxq convert`."""

from typing import Any

from mlxq.api.convert import convert_model
from mlxq.cli.summary import print_planned_sizes, print_report
from mlxq.cli.terminal import TerminalProgress
from mlxq.cli.upload import print_how_to_open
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
    for place, report in enumerate(reports):
        if report.output:
            if place:
                print()
            print_report(report, source, options["dry_run"], options["trust_remote_code"], verbose)
    if not options["dry_run"]:
        print_how_to_open([report.upload for report in reports if report.upload])
