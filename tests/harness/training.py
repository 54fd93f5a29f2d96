"""A small model and its data, for comparing distributed training with one process."""

import torch
from torch import nn
from torch.nn.functional import mse_loss

WIDTH = 8
ROWS_PER_RANK = 4
STEPS = 3


def new_model(layers=4, dtype=torch.float64):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers)]
    return nn.Sequential(*blocks).to(dtype)


def batch(step, *ranks, dtype=torch.float64):
    """The inputs and targets of these ranks at one step."""
    generators = [torch.Generator().manual_seed(1000 * step + rank) for rank in ranks]
    rows = [torch.randn(2, ROWS_PER_RANK, WIDTH, generator=each) for each in generators]
    return torch.cat(rows, dim=1).to(dtype).unbind()


def loss_of(model, step, *ranks):
    inputs, targets = batch(step, *ranks, dtype=next(model.parameters()).dtype)
    return mse_loss(model(inputs), targets)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, *ranks, optimizer=None, steps=range(STEPS), loss=loss_of):
    """Trains on the data of these ranks: one of them in a distributed run, all in the reference."""
    optimizer = optimizer or sgd(model)
    for step in steps:
        optimizer.zero_grad()
        loss(model, step, *ranks).backward()
        optimizer.step()
    return model


def assert_same_parameters(actual, expected, tolerance=1e-12):
    for mine, reference in zip(actual.parameters(), expected.parameters(), strict=True):
        whole = mine.full_tensor() if hasattr(mine, "full_tensor") else mine
        torch.testing.assert_close(whole, reference, rtol=0, atol=tolerance)
