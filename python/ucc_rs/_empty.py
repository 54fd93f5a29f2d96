"""Tensors in shared memory, on which collectives are zero-copy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def empty(*size: int | Sequence[int], dtype: "torch.dtype | None" = None) -> "torch.Tensor":
    """As `torch.empty` on the CPU, in memory that the other ranks of this host can reach.

    A collective on such tensors makes no staging copy, and gives the same bits. No other rank
    takes part in allocating one, and it belongs to no group.
    """
    import torch

    from ._loader import load_shim

    # PyTorch checks the arguments, in all the forms that it takes.
    arguments: Any = size
    like = torch.empty(*arguments, dtype=dtype, device="meta")
    tensor: torch.Tensor = load_shim().shared_like(like)
    return tensor
