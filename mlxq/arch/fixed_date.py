"""Chat templates that print today's date would make calibration and scores differ by the day."""

from datetime import datetime
from typing import Any

_DATE = datetime(2025, 6, 16, 12)
_DIRECTIVES = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpSTuwxXyYzZ", "-d", "-m", "-H", "-I")]
_REPLACEMENTS = "".join(f" | replace('{x}', '{_DATE.strftime(x)}')" for x in _DIRECTIVES)
# transformers passes only data to a template, so a macro shadows its function. Jinja drops the
# newline that follows a block.
_MACRO = "{% macro strftime_now(format) %}{{ format" + _REPLACEMENTS + " }}{% endmacro %}\n"


def _dated(template: Any) -> Any:
    if isinstance(template, dict):
        return {name: _dated(text) for name, text in template.items()}
    return _MACRO + template if "strftime_now" in template else template


def with_fixed_date(holder: Any) -> Any:
    """Give the templates of a tokenizer or a processor a fixed date, in place, and return it."""
    if template := getattr(holder, "chat_template", None):
        holder.chat_template = _dated(template)
    return holder
