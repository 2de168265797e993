"""The default calibrates, solves and checks its source in one reading."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlxq import convert_model
from mlxq.calibration import float_pass
from mlxq.model.engine.blocks import BlockTrace, can_skip
from mlxq.model.engine.model import LazyModel
from mlxq.storage.formats import tensor_files
from tests.support.models import assert_same_tensors, write_model


@pytest.mark.parametrize("holds", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_it_gives_what_separate_passes_do(tiny, tmp_path, out, monkeypatch, family, holds):
    apart = convert_model(tiny(family), tmp_path / "apart", statistics=tmp_path / "statistics")
    if not holds:
        monkeypatch.setattr(float_pass, "_ALWAYS_HELD_BYTES", 0)
    report = convert_model(tiny(family), out)
    assert_same_tensors(out, apart.output)
    assert replace(report, output=apart.output, notes=apart.notes) == apart


def test_each_byte_is_read_about_once(tmp_path, out, monkeypatch):
    source = write_model(
        tmp_path / "s", num_hidden_layers=4, hidden_size=512, intermediate_size=2048
    )
    read_into, counts = tensor_files._read_into, []

    def counted(data, path, offset):
        counts.append(len(data) if path.parent == source else 0)
        read_into(data, path, offset)

    monkeypatch.setattr(tensor_files, "_read_into", counted)
    assert convert_model(source, out).check["kl"] > 0
    assert 1 < sum(counts) / (source / "model.safetensors").stat().st_size < 1.2


class Stack(nn.Module):
    def __init__(self, reads_first):
        super().__init__()
        self.blocks = [nn.Sequential(nn.Linear(8, 8)) for _ in range(3)]
        self.head = nn.Linear(8, 2)
        self.reads_first = reads_first

    def __call__(self, x):
        first = self.blocks[0](x)
        x = self.blocks[2](self.blocks[1](first))
        return self.head(x + first if self.reads_first else x)


@pytest.mark.parametrize("reads_first", [False, True])
def test_blocks_are_skipped_only_if_nothing_later_reads_them(reads_first):
    model, batch = LazyModel.of(Stack(reads_first)), mx.ones((1, 8))
    blocks = BlockTrace.of(model, batch).main_stack
    assert blocks == ["blocks.0", "blocks.1", "blocks.2"]
    assert can_skip(model, model.schedule([batch]), blocks[:1], batch)
    assert can_skip(model, model.schedule([batch]), blocks[:2], batch) != reads_first
