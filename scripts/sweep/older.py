"""The second judge: the release of mlx-lm that LM Studio pins, in an environment of its own.

Run as a program in that environment, this answers one request for each line of its input.
"""

import json
import site
import subprocess
import sys
import tempfile
import venv
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

RELEASE = "0.31.3"
_ROOT = Path(__file__).parents[2]


def make_environment(folder: Path) -> Path:
    """Install that release into a new venv, and return its Python.

    MLX, transformers and the rest are this environment's, so that only mlx-lm differs.
    """
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/python*/site-packages")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", packages, f"mlx-lm=={RELEASE}"], check=True)
    (packages / "shared.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin/python"


@dataclass(frozen=True)
class View:
    """What the release makes of a folder: its `logits`, or else a `failure`."""

    has_architecture: bool
    failure: str
    logits: np.ndarray | None


class OlderRelease:
    """A process in that environment."""

    def __init__(self, python: Path) -> None:
        self._python = python
        self._process = self._start()

    def _start(self) -> subprocess.Popen[str]:
        command, pipe = [str(self._python), "-m", "scripts.sweep.older"], subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=_ROOT)

    def __enter__(self) -> "OlderRelease":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def view(self, folder: Path, generates: bool = True) -> View:
        """Open the folder by the public `load`, generate with it, and run it on the tokens."""
        assert self._process.stdin and self._process.stdout
        with tempfile.TemporaryDirectory() as work:
            file = Path(work, "logits.npy")
            request = json.dumps([str(folder), str(file), generates])
            print(request, file=self._process.stdin, flush=True)
            if reply := self._process.stdout.readline():
                has_architecture, failure = json.loads(reply)
                return View(has_architecture, failure, np.load(file) if file.exists() else None)
        self._process.communicate()
        self._process = self._start()
        return View(True, "the process died", None)


def _serve() -> None:
    from mlxq.runtime.cpu.process import tune_cpu

    tune_cpu()
    from mlx_lm.utils import _get_classes, load_config

    from scripts.sweep import stock

    def run(folder: Path, file: str, generates: bool) -> None:
        if generates and (folder / "tokenizer.json").exists():
            stock.generate("mlx_lm", folder)
        np.save(file, np.array(stock.output(stock.load_model("mlx_lm", folder))))

    assert version("mlx-lm") == RELEASE
    for line in sys.stdin:
        folder, file, generates = json.loads(line)
        with redirect_stdout(sys.stderr):
            is_lacking = stock.failure_of(_get_classes, load_config(Path(folder)))
            failure = is_lacking or stock.failure_of(run, Path(folder), file, generates)
        print(json.dumps([not is_lacking, failure]), flush=True)


if __name__ == "__main__":
    _serve()
