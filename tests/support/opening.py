"""Opening a source as a conversion does."""

from mlxq.source.binding import download_and_bind
from mlxq.source.opening import open_model


def bound(where, progress, *arguments, **options):
    return download_and_bind(open_model(where, progress, *arguments, **options), progress)
