"""`mlxq upload`."""

from typing import Any

from mlxq.api.upload import upload_model
from mlxq.cli.terminal import TerminalProgress


def run(progress: TerminalProgress, **options: Any) -> None:
    url = upload_model(progress=progress, **options)
    progress.finish()
    print(url)
