"""The built-in texts, which are all model-written.

Calibration uses calibration.json, head.json, openings.json and conversations.json. Scoring uses
evaluation.txt, replies.json and probes.json. The two groups share no text.
"""

from importlib import resources

__all__ = ["built_in"]


def built_in(name: str) -> str:
    return (resources.files(__name__) / name).read_text("utf-8")
