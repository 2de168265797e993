"""Convert every architecture of mlx-lm and mlx-vlm that can be built tiny, and judge the result.

python -m scripts.sweep [mlx_lm:llama ...] [--method gptq] [--jobs 2] [--log FILE]

With PyTorch installed, each is also tried in the files that transformers itself saves. A
second judge is an older mlx-lm, which is installed for the run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

import mlxq

mlxq.tune_cpu()

from scripts.measuring import print_heading, print_row  # noqa: E402
from scripts.sweep.older import RELEASE, OlderRelease, make_environment  # noqa: E402
from scripts.sweep.sources import architectures  # noqa: E402
from scripts.sweep.trial import Outcome, try_architecture  # noqa: E402

_NAMES_FOR_A_PROCESS, _SECONDS_FOR_A_NAME = 12, 120
_VERDICTS = ("right", "refused", "WRONG", "unbuilt")
# Of those that are right.
_DETAILS: dict[str, Callable[[Outcome], bool]] = {
    "generated": lambda outcome: outcome.generated,
    "by weights alone": lambda outcome: outcome.judged_by == "weights",
    "by rtn alone": lambda outcome: not outcome.calibrated,
    "as transformers saves it": lambda outcome: outcome.layout == "transformers",
    f"right in {RELEASE}": lambda outcome: outcome.older == "right",
    f"fails in {RELEASE}": lambda outcome: outcome.older == "fails",
    f"differs in {RELEASE}": lambda outcome: outcome.older == "differs",
}


def _in_a_process(method: str | None, older: Path, names: list[str]) -> list[Outcome]:
    """An architecture may bring the interpreter down."""
    command = [sys.executable, "-m", "scripts.sweep", "--worker", str(older), *names]
    command += ["--method", method] if method else []
    try:
        printed = subprocess.run(
            command, capture_output=True, timeout=_SECONDS_FOR_A_NAME * len(names)
        ).stdout
    except subprocess.TimeoutExpired as late:
        printed = late.stdout or b""
    outcomes = [Outcome(**json.loads(x)) for x in printed.splitlines() if x.startswith(b'{"name"')]
    if left := [name for name in names if name not in {outcome.name for outcome in outcomes}]:
        outcomes.append(Outcome(left[0], "WRONG", detail="the process died"))
    return outcomes + (_in_a_process(method, older, left[1:]) if left[1:] else [])


def _print_summary(outcomes: list[Outcome]) -> None:
    by_name = defaultdict(list)
    for outcome in outcomes:
        by_name[outcome.name].append(outcome)
    counts: Counter[tuple[str, str]] = Counter()
    for name in by_name:
        own = [outcome for outcome in by_name[name] if outcome.layout != "fused"]
        library, worst = name.partition(":")[0], max(own, key=lambda o: _VERDICTS.index(o.verdict))
        for outcome in [outcome for outcome in by_name[name] if outcome.layout == "fused"]:
            counts[f"{library}, fused experts", outcome.verdict] += 1
        counts[library, worst.verdict] += 1
        if worst.verdict == "right":
            for column, applies in _DETAILS.items():
                counts[library, column] += any(map(applies, own))
    columns = (*_VERDICTS, *_DETAILS)
    print_heading("library", *columns)
    for library in sorted({library for library, _ in counts}):
        print_row(library, *(counts[library, column] for column in columns))
    for outcome in outcomes:
        name = f"{outcome.name} ({outcome.layout})"
        if outcome.verdict in ("refused", "WRONG"):
            print(f"{name} is {outcome.verdict}: {outcome.detail}")
        elif outcome.older_detail:
            print(f"{name} {outcome.older} in {RELEASE}: {outcome.older_detail}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="by default, all")
    parser.add_argument("--method")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--log", type=Path, help="for every outcome, as JSON Lines")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = arguments.names or architectures()
    if arguments.worker:
        with OlderRelease(arguments.worker) as older:
            for name in names:
                for outcome in try_architecture(name, arguments.method, older):
                    print(json.dumps(asdict(outcome)), flush=True)
        return 0
    count = max(arguments.jobs, len(names) // _NAMES_FOR_A_PROCESS)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.jobs) as pool:
        python = make_environment(Path(folder))
        dealt = filter(None, (names[i::count] for i in range(count)))
        shares = pool.map(partial(_in_a_process, arguments.method, python), dealt)
        outcomes = sorted((o for share in shares for o in share), key=lambda o: o.name)
    if arguments.log:
        arguments.log.write_text("".join(json.dumps(asdict(o)) + "\n" for o in outcomes))
    _print_summary(outcomes)
    return any(outcome.verdict == "WRONG" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
