import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

import mlxq
import mlxq.nn as nn
from mlxq import MlxqWarning
from tests.support.nets import ConvNet, images


def warmed(model, x):
    """With running statistics and affine parameters that are far from the identity."""
    for _ in range(20):
        model(3 * x + 1)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm)]
    for norm in norms:
        norm.update(
            {key: mx.random.normal(norm[key].shape) for key in ("weight", "bias") if key in norm}
        )
    return model.eval()


def test_batch_norms_fold_into_convolutions_and_linear_layers():
    model = warmed(ConvNet(), x := images())
    wanted = model(x)
    assert mx.allclose(mlxq.fuse_batch_norms(model, x)(x), wanted, atol=1e-5)
    assert not any("norm" in name for name, _ in tree_flatten(model.parameters()))
    model = nn.Sequential(
        nn.Conv1d(4, 6, 3),
        nn.BatchNorm(6, affine=False),
        nn.ConvTranspose1d(6, 5, 2),
        nn.BatchNorm(5),
    )
    wanted = warmed(model, x := mx.random.normal((3, 9, 4)))(x)
    assert mx.allclose(mlxq.fuse_batch_norms(model)(x), wanted, atol=1e-5)
    assert not any(isinstance(layer, nn.BatchNorm) for layer in model.layers)


def test_an_output_that_is_also_read_elsewhere_is_not_folded():
    class Skipping(ConvNet):
        def __call__(self, x):
            x = self.conv(x)
            return self.hidden_norm(self.hidden((self.norm(x) + x).flatten(1)))

    wanted = (model := warmed(Skipping(), x := images()))(x)
    with pytest.warns(MlxqWarning, match="^norm cannot be folded"):
        mlxq.fuse_batch_norms(model, x)
    assert mx.allclose(model(x), wanted, atol=1e-5) and isinstance(model.hidden_norm, nn.Identity)
