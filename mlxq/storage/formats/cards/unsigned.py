"""The cards of mlxq 0.1.0, which have no signature. Its lines are known by their wording."""

import re
from collections.abc import Sequence

GENERATED_KEYS = ("library_name", "base_model", "base_model_relation")
_SUMMARY = re.compile(r"`.*`, converted for MLX with mlxq: .* bits per weight\.")
_SIZE = r"[\d.]+ \w*B"
_WORDINGS = (
    _SUMMARY.pattern,
    r"# `.*`|## (Recipe|Memory|Quality|Speculative decoding|Use)|### All sizes",
    r"<!-- (mlxq writes what follows|up to here) -->",
    r"- [a-z_]+: `.*`|- schemes \(bits/group\): .*",
    rf"The weights take {_SIZE}: .* comes on top\.",
    r"This is a prediction for text, .* by default\.",
    r"- (KL divergence from the source|Same most likely token|Mean cosine with the source's).*",
    r"- .*, with its standard error: .* of built-in data\.|- By domain: .*\d",
    r"- Smoke check against the source, .*(passed|damaged\*\*|evaluate`'s\.)",
    r"- From a short check on .* built-in text|- Not compared with the source end to end",
    r"- \*\*The (check found|evaluation gave|source itself, as read,) .*\*\*",
    r"- Quantized, and not measured, .*`|- Distillation took the .*\d",
    r"- Mean SQNR of the weights: .* rows|- Loaded strictly by stock \S+ after the conversion",
    r"These figures are the smoke check's, .* properly\.|!\[Loss against size\]\(.*\)",
    r"`mlxq_report.json` has the figures for each layer\.",
    r"(Its draft head, for|The checkpoint holds its draft head: give) mlx-vlm.*(name|time)\.",
)
_LINE = re.compile("|".join(_WORDINGS))
_TABLE_HEADINGS = ("| context in tokens | memory |", "| model | size | bits per weight |")


def generated_lines(lines: Sequence[str]) -> set[int]:
    """Return the numbers of mlxq's own among the lines that are not blank: none in another card."""
    if not any(map(_SUMMARY.fullmatch, lines)):
        return set()
    numbers = set()
    in_table = False
    in_usage = False
    for number, line in enumerate(lines):
        in_table = line.startswith(_TABLE_HEADINGS) or (in_table and line.startswith("|"))
        in_usage = in_usage or (line == "```python" and lines[number - 1] == "## Use")
        if in_table or in_usage or _LINE.fullmatch(line):
            numbers.add(number)
        in_usage = in_usage and line != "```"
    return numbers
