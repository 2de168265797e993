"""What each size of a run takes on disk and in memory, as one table."""

from collections.abc import Sequence

from mlxq.cli.terminal import print_table
from mlxq.memory.macs import mac_text, smallest_mac
from mlxq.quality.report import Report
from mlxq.runtime import size_text


def _mac(needed: int) -> str:
    memory = smallest_mac(needed)
    return mac_text(memory) if memory else "none"


def print_sizes(reports: Sequence[Report]) -> None:
    """Print the table. A model that keeps no KV cache has just its weights to fit."""
    contexts = [f"{need['context']:,}" for need in reports[0].memory or ()]
    rows = []
    for report in reports:
        needs = [need["bytes"] for need in report.memory or ()]
        macs = " / ".join(map(_mac, needs or [report.output_bytes]))
        name = report.output.name if report.output else ""
        size = [size_text(report.output_bytes), f"{report.bits_per_weight:.2f}"]
        rows.append([name, *size, *map(size_text, needs), macs])
    memory = [f"memory at {context}" for context in contexts]
    print_table(["checkpoint", "size", "bits/weight", *memory, "smallest Mac"], rows)
    if contexts:
        print("The memory and the smallest Mac are predicted for each context, in tokens.")
