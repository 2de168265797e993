import os

from mlxq.runtime.cpu.process import tune_cpu
from tests.support.pinning import pin_worker

pin_worker()
tune_cpu()
os.environ.setdefault("MLX_ENABLE_TF32", "0")  # The tests' tolerances are those of float32.

import gc  # noqa: E402
import shutil  # noqa: E402
import signal  # noqa: E402
import sys  # noqa: E402
from importlib import import_module  # noqa: E402

import mlx.core as mx  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from mlxq import convert_model  # noqa: E402
from mlxq.cli.main import main  # noqa: E402
from tests.support.hub import StandInHub, point_client_at  # noqa: E402
from tests.support.models import write_model  # noqa: E402

settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


# The tests of `-m quick`: the lower packages, and the main paths through each job.
QUICK = (
    *("tensor", "nn", "plan", "storage/formats", "model/engine", "calibration", "source"),
    *("toolkit", "cli", "api/test_arguments", "methods/test_table", "publishing/test_uploads"),
    *("conversion/test_one_pass", "conversion/test_ordinary_results", "test_docs"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_long = item.get_closest_marker("real") or item.get_closest_marker("slow")
        if item.nodeid.removeprefix("tests/").startswith(QUICK) and not is_long:
            item.add_marker("quick")


def pytest_collection_finish():
    """Spare the collector its walks over all that the libraries have imported."""
    gc.freeze()
    gc.set_threshold(10_000)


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
def hub(tmp_path, monkeypatch):
    """This process's Hub client talks to it, and so does that of any process that it starts."""
    with StandInHub(tmp_path / "hub-home") as server:
        point_client_at(server, monkeypatch)
        yield server


@pytest.fixture
def run(capsys):
    """Runs a command in this process. Gives its stdout or, if it is to fail, its stderr."""

    def run(*arguments, status=0):
        handler = signal.getsignal(signal.SIGTERM)
        capsys.readouterr()
        ended = main([*map(str, arguments)])
        signal.signal(signal.SIGTERM, handler)
        run.printed = capsys.readouterr()
        assert ended == status, run.printed.err
        return run.printed.err if status else run.printed.out

    return run


@pytest.fixture
def refused(run):
    """Runs a command that must fail, and gives its one error line."""

    def refused(*arguments):
        lines = run(*arguments, status=1).splitlines()
        [line] = [line for line in lines if line.startswith("error:")]
        return line

    return refused


@pytest.fixture(scope="session")
def converted(tiny, tmp_path_factory):
    """A checkpoint that tests share, and so must not change or upload."""
    folder = tmp_path_factory.mktemp("converted") / "q"
    return convert_model(tiny("llama"), folder, method="rtn").output


@pytest.fixture
def checkpoint(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "q")


@pytest.fixture
def without_mlx_vlm(monkeypatch):
    """As an install without the `vlm` extra."""
    for name in ("embedding", "generation", "image_text", "other", "reranking"):
        import_module(f"mlxq.tasks.{name}")
    import_module("mlxq.api.convert")
    for name, module in list(sys.modules.items()):
        if name.startswith("mlxq.") and hasattr(module, "mlx_vlm"):
            monkeypatch.setattr(module, "mlx_vlm", lambda: None)
