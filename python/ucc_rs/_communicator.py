"""Blocking calls that skip `torch.distributed`'s Python and PyTorch's dispatcher."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend

from ._group_backends import our_backend
from ._loader import load_shim

# ReduceOp.SUM and its kind, or what ReduceOp.PREMUL_SUM makes.
_Op = dist.ReduceOp | dist.ReduceOp.RedOpType


class Communicator:
    """The blocking calls of `torch.distributed` on one group, at a fraction of their overhead.

    Each method has the arguments, the result and the errors of the function of its name, with the
    communicator's group as the default. Its calls take their places among the group's ordinary
    ones, and may pair up with those on other ranks. Making one involves no other rank.

    Raises:
        ValueError: if this rank is not in the group, or the group does not use ucc_rs.
    """

    __module__ = "ucc_rs"

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        if isinstance(group, Backend):
            raise TypeError("ucc_rs.Communicator takes a ProcessGroup, not a Backend.")
        backend = our_backend(group, "ucc_rs.Communicator")
        self._group = dist.distributed_c10d._get_default_group() if group is None else group
        # A tensor of another backend, or of one that PyTorch has wrapped, takes the ordinary way.
        devices = [d for d in self._group._device_types if self._group._get_backend(d) is backend]
        self._direct = load_shim().DirectCalls(backend, devices)
        # While this is not empty, a coalescing manager may be holding earlier calls back.
        self._coalescing = dist.distributed_c10d._world.pg_coalesce_state

    def all_reduce(
        self,
        tensor: Tensor,
        op: _Op = dist.ReduceOp.SUM,
        group: dist.ProcessGroup | None = None,
        async_op: bool = False,
    ) -> None:
        """Replace every rank's `tensor` with the reduction of all."""
        if group is not None or async_op:
            self._check(group, async_op)
        if self._coalescing or not self._direct.all_reduce(tensor, op):
            dist.all_reduce(tensor, op, self._group)

    def broadcast(
        self,
        tensor: Tensor,
        src: int | None = None,
        group: dist.ProcessGroup | None = None,
        async_op: bool = False,
        group_src: int | None = None,
    ) -> None:
        """Copy the `tensor` of the global rank `src` into every other rank's."""
        self._check(group, async_op)
        root = self._group_rank(src, group_src)
        if root is None or not self._direct.broadcast(tensor, root):
            dist.broadcast(tensor, src, self._group, group_src=group_src)

    def all_gather_into_tensor(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup | None = None,
        async_op: bool = False,
    ) -> None:
        """Fill every rank's `output_tensor` with all inputs, in rank order."""
        self._check(group, async_op)
        if self._coalescing or not self._direct.all_gather(output_tensor, input_tensor):
            _all_gather(output_tensor, input_tensor, self._group)

    def reduce_scatter_tensor(
        self,
        output: Tensor,
        input: Tensor,
        op: _Op = dist.ReduceOp.SUM,
        group: dist.ProcessGroup | None = None,
        async_op: bool = False,
    ) -> None:
        """Give each rank its part of the reduction of all inputs."""
        self._check(group, async_op)
        if self._coalescing or not self._direct.reduce_scatter(output, input, op):
            _reduce_scatter(output, input, op, self._group)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int] | None = None,
        input_split_sizes: list[int] | None = None,
        group: dist.ProcessGroup | None = None,
        async_op: bool = False,
    ) -> None:
        """Give each rank its part of every rank's `input`."""
        self._check(group, async_op)
        if not self._direct.all_to_all(output, input, output_split_sizes, input_split_sizes):
            dist.all_to_all_single(
                output, input, output_split_sizes, input_split_sizes, self._group
            )

    def barrier(
        self,
        group: dist.ProcessGroup | None = None,
        async_op: bool = False,
        device_ids: list[int] | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        """Return once every rank has called it. PyTorch 2.11 has no `timeout`."""
        self._check(group, async_op)
        is_plain = device_ids is None and timeout is None and self._group.bound_device_id is None
        if not (is_plain and self._direct.barrier()):
            limit: dict[str, Any] = {} if timeout is None else {"timeout": timeout}
            dist.barrier(self._group, device_ids=device_ids, **limit)

    def send(
        self,
        tensor: Tensor,
        dst: int | None = None,
        group: dist.ProcessGroup | None = None,
        tag: int = 0,
        group_dst: int | None = None,
    ) -> None:
        """Send `tensor` to the global rank `dst`."""
        self._check(group)
        peer = self._group_rank(dst, group_dst)
        if peer is None or not self._direct.send(tensor, peer, tag):
            dist.send(tensor, dst, self._group, tag, group_dst)

    def recv(
        self,
        tensor: Tensor,
        src: int | None = None,
        group: dist.ProcessGroup | None = None,
        tag: int = 0,
        group_src: int | None = None,
    ) -> int:
        """Receive into `tensor` from the global rank `src`, or from any, and return that rank."""
        self._check(group)
        peer = self._group_rank(src, group_src)
        # Without `src`, torch.distributed refuses a message from the rank itself.
        is_refused = src is None and peer == self._group.rank()
        if peer is None or is_refused or not self._direct.recv(tensor, peer, tag):
            return dist.recv(tensor, src, self._group, tag, group_src)
        return dist.get_global_rank(self._group, peer) if src is None else src

    def _check(self, group: dist.ProcessGroup | None, async_op: bool = False) -> None:
        if async_op:
            raise ValueError(
                "ucc_rs.Communicator's calls block. For async_op=True, call torch.distributed's "
                "function on the same group."
            )
        if group is not None and group is not self._group:
            raise ValueError(
                "`group` is not the group of this ucc_rs.Communicator. Make one for each group."
            )

    def _group_rank(self, global_rank: int | None, group_rank: int | None) -> int | None:
        """None unless exactly one of the two is given."""
        if global_rank is None:
            return group_rank
        return dist.get_group_rank(self._group, global_rank) if group_rank is None else None


# Newer versions warn of the older names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
