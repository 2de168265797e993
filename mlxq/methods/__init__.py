"""One file for each method, the statistics that they work from, and the one driver."""

__all__: list[str] = []
