"""The two training steps of training.py. Each builds the same weights and data on every call."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# Six such layers have 25.2 million parameters.
_WIDTH = 2048
_LAYERS = 6
_SAMPLES_PER_RANK = 4

# The shape of the reference DLRM for the Criteo Kaggle data, with tables of one size.
_TABLES = 26
_TABLE_ROWS = 100_000
_BOTTOM = (13, 512, 256, 64, 16)
_TOP = (512, 256, 1)
_DLRM_BATCH = 128

_BATCHES = 8


@dataclass(frozen=True)
class Training:
    # Takes the step's number, and returns this rank's loss.
    step: Callable[[int], float]
    replicated: nn.Module


def dense(group: dist.ProcessGroup) -> Training:
    """A wide perceptron on a few samples, so that a step is mostly its gradients' all_reduce."""
    torch.manual_seed(0)
    model = _replicate(_perceptron(*[_WIDTH] * (_LAYERS + 1)), group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(1 + group.rank())
    batches = torch.randn(_BATCHES, 2, _SAMPLES_PER_RANK, _WIDTH)

    def step(number: int) -> float:
        inputs, targets = batches[number % _BATCHES]
        return _optimizer_step(optimizer, nn.functional.mse_loss(model(inputs), targets))

    return Training(step, model)


def dlrm(group: dist.ProcessGroup) -> Training:
    """Each rank has some of the tables, and a replica of the rest.

    A step makes three all_to_all calls (indices, embeddings, their gradients) and DDP's all_reduce.
    """
    ranks = group.size()
    tables, samples = -(-_TABLES // ranks), -(-_DLRM_BATCH // ranks)
    torch.manual_seed(0)
    model = _replicate(_Interaction(tables * ranks), group)
    torch.manual_seed(1 + group.rank())
    embeddings = nn.Embedding(tables * _TABLE_ROWS, _BOTTOM[-1], sparse=True)
    nn.init.normal_(embeddings.weight, std=0.25)
    optimizer = torch.optim.SGD([*model.parameters(), *embeddings.parameters()], lr=0.05)
    features = torch.randn(_BATCHES, samples, _BOTTOM[0])
    clicks = torch.randint(2, (_BATCHES, samples, 1)).float()
    indices = torch.randint(_TABLE_ROWS, (_BATCHES, ranks, samples, tables))
    indices += _TABLE_ROWS * torch.arange(tables)

    def step(number: int) -> float:
        batch = number % _BATCHES
        looked_up = _Exchange.apply(embeddings(_all_to_all(indices[batch], group)), group)
        logits = model(features[batch], looked_up.transpose(0, 1).flatten(1, 2))
        loss = nn.functional.binary_cross_entropy_with_logits(logits, clicks[batch])
        return _optimizer_step(optimizer, loss)

    return Training(step, model)


class _Interaction(nn.Module):
    def __init__(self, tables: int) -> None:
        super().__init__()
        self.pairs = torch.tril_indices(tables + 1, tables + 1, offset=-1)
        self.bottom = _perceptron(*_BOTTOM)
        self.top = _perceptron(_BOTTOM[-1] + self.pairs.shape[1], *_TOP)

    def forward(self, features: torch.Tensor, looked_up: torch.Tensor) -> torch.Tensor:
        bottom = self.bottom(features)
        vectors = torch.cat([bottom.unsqueeze(1), looked_up], dim=1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits: torch.Tensor = self.top(torch.cat([bottom, products], dim=1))
        return logits


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parts: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        context.group = group
        return _all_to_all(parts, group)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _all_to_all(gradients[0].contiguous(), context.group), None


def _all_to_all(parts: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=group)
    return received


def _perceptron(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        linear = nn.Linear(inputs, outputs)
        # With the default, signals fade from layer to layer, and the loss would hardly show a
        # wrong gradient.
        nn.init.kaiming_uniform_(linear.weight)
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _replicate(model: nn.Module, group: dist.ProcessGroup) -> nn.Module:
    return DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)


def _optimizer_step(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
