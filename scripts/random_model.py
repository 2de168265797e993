"""Write a model with random weights, for timing. Its outputs mean nothing.

python -m scripts.random_model FOLDER TOKENIZER_FOLDER CONFIG_AS_JSON
"""

import json
import shutil
import sys
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten


def main() -> None:
    folder, tokenizer, config = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
    package = import_module(f"mlx_lm.models.{config['model_type']}")
    parameters = package.Model(package.ModelArgs.from_dict(config)).parameters()
    by_block: dict[tuple[str, ...], dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, array in tree_flatten(parameters):
        by_block[tuple(name.split(".")[:3])][name] = array.shape

    folder.mkdir()
    noise = (0.02 * mx.random.normal((1_000_003,))).astype(mx.bfloat16)
    files: dict[str, str] = {}
    for number, shapes in enumerate(by_block.values(), 1):
        file = f"model-{number:05d}-of-{len(by_block):05d}.safetensors"
        tensors = {name: mx.ones(shape, mx.bfloat16) for name, shape in shapes.items()}
        for name, ones in tensors.items():
            if ones.ndim > 1:
                repeated = mx.tile(mx.random.permutation(noise), ones.size // noise.size + 1)
                tensors[name] = repeated[: ones.size].reshape(ones.shape)
        mx.save_safetensors(str(folder / file), tensors, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    for companion in tokenizer.glob("tokenizer*"):
        shutil.copyfile(companion, folder / companion.name)


if __name__ == "__main__":
    main()
