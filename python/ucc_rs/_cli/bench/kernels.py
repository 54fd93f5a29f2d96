"""The computations that run between a trace's calls, and beside --overlap's."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import embedding_bag

from .trace import Lookup, Product


def make_kernel(kernel: Product | Lookup, device: torch.device) -> Callable[[], None]:
    once = _product(kernel, device) if isinstance(kernel, Product) else _lookup(kernel, device)
    # A first run loads libraries, which no backend should be charged for.
    once()

    def repeat() -> None:
        for _ in range(kernel.count):
            once()

    return repeat


def _product(product: Product, device: torch.device) -> Callable[[], object]:
    ones = partial(torch.ones, dtype=getattr(torch, product.dtype), device=device)
    left, right = ones(product.rows, product.inner), ones(product.inner, product.columns)
    return partial(torch.mm, left, right, out=ones(product.rows, product.columns))


def _lookup(lookup: Lookup, device: torch.device) -> Callable[[], object]:
    """All tables as one, in which each has a range of rows."""
    weights = torch.ones(lookup.tables * lookup.rows, lookup.width, device=device)
    starts = lookup.rows * torch.arange(lookup.tables, device=device).view(-1, 1, 1)
    picks = torch.randint(lookup.rows, (lookup.tables, lookup.batch, lookup.bag), device=device)
    forward = partial(embedding_bag, (starts + picks).flatten(0, 1), mode="sum", sparse=True)
    if not lookup.backward:
        return partial(forward, weights)
    output = forward(weights.requires_grad_())
    return partial(torch.autograd.grad, output, weights, torch.ones_like(output), retain_graph=True)
