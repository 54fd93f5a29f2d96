"""The computations that run between a trace's calls, and beside --overlap's."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import embedding_bag

from .trace import EmbeddingLookup, Gemm


def make_kernel(kernel: Gemm | EmbeddingLookup, device: torch.device) -> Callable[[], None]:
    once = _gemm(kernel, device) if isinstance(kernel, Gemm) else _embedding_lookup(kernel, device)
    # A first run loads libraries, which no backend should be charged for.
    once()

    def repeat() -> None:
        for _ in range(kernel.count):
            once()

    return repeat


def _gemm(gemm: Gemm, device: torch.device) -> Callable[[], object]:
    ones = partial(torch.ones, dtype=getattr(torch, gemm.dtype), device=device)
    left, right = ones(gemm.rows, gemm.inner), ones(gemm.inner, gemm.columns)
    return partial(torch.mm, left, right, out=ones(gemm.rows, gemm.columns))


def _embedding_lookup(lookup: EmbeddingLookup, device: torch.device) -> Callable[[], object]:
    """The tables are ranges of rows in one weight matrix."""
    weights = torch.ones(lookup.tables * lookup.rows, lookup.width, device=device)
    starts = lookup.rows * torch.arange(lookup.tables, device=device).view(-1, 1, 1)
    indices = torch.randint(lookup.rows, (lookup.tables, lookup.batch, lookup.bag), device=device)
    forward = partial(embedding_bag, (starts + indices).flatten(0, 1), mode="sum", sparse=True)
    if not lookup.backward:
        return partial(forward, weights)
    output = forward(weights.requires_grad_())
    return partial(torch.autograd.grad, output, weights, torch.ones_like(output), retain_graph=True)
