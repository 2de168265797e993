from mlxq.runtime.cpu import tune_cpu

tune_cpu()

import shutil  # noqa: E402
import sys  # noqa: E402
from importlib import import_module  # noqa: E402

import mlx.core as mx  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from tests.support.hub import StandInHub  # noqa: E402
from tests.support.models import write_model  # noqa: E402

settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    mx.random.seed(0)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """family -> a folder that tests share, and so must not change."""
    folders = {}

    def folder(family):
        if family not in folders:
            folders[family] = write_model(tmp_path_factory.mktemp("tiny") / family, family)
        return folders[family]

    return folder


@pytest.fixture
def llama(tiny, tmp_path):
    """A copy for a test to change."""
    return shutil.copytree(tiny("llama"), tmp_path / "llama")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def hub(tmp_path):
    with StandInHub(tmp_path / "hub-home") as server:
        yield server


@pytest.fixture
def without_mlx_vlm(monkeypatch):
    """As an install without the `vlm` extra."""
    for name in ("embedding", "generation", "image_text", "other", "reranking"):
        import_module(f"mlxq.tasks.{name}")
    import_module("mlxq.api.convert")
    for name, module in list(sys.modules.items()):
        if name.startswith("mlxq.") and hasattr(module, "mlx_vlm"):
            monkeypatch.setattr(module, "mlx_vlm", lambda: None)
