"""Stream a random mixture of experts from the tests' stand-in for the Hub, and count the requests.

The stand-in has the Hub's rate limit and signed URLs. The result must equal that of a local folder.

python -m scripts.benchmark_hub [--blocks 53] [--experts 128] [--width 128] [--method rtn]
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import mlxq

_BLOCKS_IN_A_FILE = 4


def _write_source(folder: Path, blocks: int, experts: int, width: int) -> int:
    """Write a tensor for each expert's matrix, and return the number of tensors."""
    import mlx.core as mx
    import numpy as np
    from safetensors.numpy import save_file

    from tests.support.models import relabel, tensors_of, write_model

    shape = {"hidden_size": width, "moe_intermediate_size": max(64, width * 3 // 8)}
    write_model(folder, "qwen3_moe", num_hidden_layers=blocks, num_experts=experts, **shape)
    tensors = tensors_of(folder)
    count = -(-blocks // _BLOCKS_IN_A_FILE)
    shards: dict[str, dict] = defaultdict(dict)
    for name, array in tensors.items():
        number = int(name.split(".")[2]) // _BLOCKS_IN_A_FILE if ".layers." in name else 0
        shards[f"model-{number + 1:05d}-of-{count:05d}.safetensors"][name] = array
    for file, shard in shards.items():
        # Use the library that transformers uses, which stores the tensors in order of their names.
        words = {name: np.array(array.view(mx.uint16)) for name, array in shard.items()}
        save_file(words, folder / "model.safetensors", {"format": "pt"})
        relabel(folder, dict.fromkeys(shard, "BF16"))
        (folder / "model.safetensors").rename(folder / file)
    index = {name: file for file, shard in shards.items() for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return len(tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=53)
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--method")
    parser.add_argument("--latency", type=float, default=0.05, help="seconds for each request")
    arguments = parser.parse_args()
    mlxq.tune_cpu()
    import pytest

    from tests.support.hub import StandInHub, point_client_at
    from tests.support.models import assert_same_tensors

    with (
        tempfile.TemporaryDirectory() as name,
        StandInHub(Path(name, "home")) as hub,
        pytest.MonkeyPatch.context() as patch,
    ):
        source = Path(name, "source")
        tensors = _write_source(source, arguments.blocks, arguments.experts, arguments.width)
        point_client_at(hub, patch)
        hub.publish("org/experts", source)
        hub.commit("org/experts")
        hub.latency = arguments.latency
        seconds = {}
        for kind, where in {"local": str(source), "streamed": "org/experts"}.items():
            start = time.monotonic()
            mlxq.convert_model(where, Path(name, kind), method=arguments.method, stream=True)
            seconds[kind] = time.monotonic() - start
        assert_same_tensors(Path(name, "streamed"), Path(name, "local"))
        sizes = [file.stat().st_size for file in source.glob("*.safetensors")]
    fetched = sum(count for _, _, count in hub.ranges)
    resolves = sum(file.endswith(".safetensors") for _, file in hub.resolves)
    print(f"source: {tensors:,} tensors in {len(sizes)} files, {sum(sizes) / 1e6:.0f} MB")
    print(f"requests for weights: {resolves} to /resolve/, {len(hub.ranges)} for ranges")
    print(f"fetched: {fetched / 1e6:.0f} MB, {fetched / sum(sizes):.2f} of the source")
    print(f"seconds: {seconds['streamed']:.0f} streamed, {seconds['local']:.0f} from the folder")
    print(f"seconds of waiting for the rate limit: {hub.now:.0f}")


if __name__ == "__main__":
    main()
