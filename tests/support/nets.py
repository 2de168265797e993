"""Small models that are no language models, and a task to train them on."""

from itertools import pairwise

import mlx.core as mx
import mlx.optimizers as optimizers

import mlxq.nn as nn


def mlp(*widths):
    pairs = pairwise(widths)
    return nn.Sequential(*[x for pair in pairs for x in (nn.Linear(*pair), nn.ReLU())][:-1])


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm(8)
        self.hidden, self.hidden_norm = nn.Linear(288, 50), nn.BatchNorm(50)
        self.head = nn.Linear(50, 5)

    def __call__(self, x):
        x = nn.relu(self.norm(self.conv(x))).flatten(1)
        return self.head(nn.relu(self.hidden_norm(self.hidden(x))))


def images(count=16):
    return mx.random.normal((count, 8, 8, 3))


def task(count):
    """Points of a plane, spread over 64 features, and the ring and half that each lies in."""
    points = mx.random.normal((count, 2))
    labels = 2 * (mx.square(points).sum(-1) > 1.4) + (points[:, 0] * points[:, 1] > 0)
    return mx.tanh(points @ mx.random.normal((2, 64), key=mx.random.key(5))), labels


def loss_of(model, x, labels):
    return nn.losses.cross_entropy(model(x), labels, reduction="mean")


def train(model, steps, rate=3e-3):
    optimizer = optimizers.Adam(rate)
    for _ in range(steps):
        optimizer.update(model, nn.value_and_grad(model, loss_of)(model, *task(128))[1])
        mx.eval(model.state, optimizer.state)
    return model
