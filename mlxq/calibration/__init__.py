"""Calibration: the data that a model is run on, and the statistics that come of it."""

__all__: list[str] = []
