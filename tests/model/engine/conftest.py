from tests.support.metal import each_way_of_working  # noqa: F401
