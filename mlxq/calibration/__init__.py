"""Calibration: the data that a model is run on, and the statistics that are gathered from it."""

__all__: list[str] = []
