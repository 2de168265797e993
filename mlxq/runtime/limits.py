"""The ranges of the numbers that users give."""

from mlxq.runtime.errors import OptionError

# No text, context or answer is longer.
MOST_TOKENS = 1_000_000_000


def check_range(flag: str, value: float | None, least: float, most: float) -> None:
    """Raise OptionError unless a value that is given lies in the range, as NaN does not."""
    if value is not None and not least <= value <= most:
        raise OptionError(f"{flag} must be at least {least:,} and at most {most:,}")
