"""`mlxq upload`."""

from mlxq.cli.terminal import TerminalProgress
from mlxq.hub.upload import upload_model


def run(_: TerminalProgress, folder: str, repo_id: str, private: bool) -> None:
    print(upload_model(folder, repo_id, private))
