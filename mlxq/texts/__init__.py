"""The built-in texts, which are all model-written.

calibration.json, head.json, openings.json  for calibration
evaluation.txt, replies.json, probes.json   for scoring, and never used in calibration
"""

from importlib import resources

__all__ = ["built_in"]


def built_in(name: str) -> str:
    return (resources.files(__name__) / name).read_text("utf-8")
