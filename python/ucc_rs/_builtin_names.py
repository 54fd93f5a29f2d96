"""Watches PyTorch make the groups of a name that ucc_rs has taken over: "gloo" or "ucc".

PyTorch knows those names itself, so it may go round a plugin, and it tells Gloo a group's members
only once that has formed. Both show in the one function that makes every group.
"""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class NewGroup(NamedTuple):
    name: str
    rank: int
    size: int
    # Empty for a world.
    global_ranks: list[int]


_finishers: dict[str, Callable[["ProcessGroup"], None]] = {}
_making = threading.local()


def take_over(name: str, finish: Callable[["ProcessGroup"], None]) -> None:
    """From now on, call `finish` with each new group that has a backend of this name."""
    import torch.distributed as dist

    if not _finishers:
        c10d: Any = dist.distributed_c10d
        c10d._new_process_group_helper = _watched(c10d._new_process_group_helper)
    _finishers[name] = finish


def require_distributed(caller: str) -> None:
    import torch.distributed as dist

    if not dist.is_available():
        raise RuntimeError(
            f"{caller}: this PyTorch has no torch.distributed. Install one that does."
        )


def group_in_the_making() -> NewGroup | None:
    """The group that PyTorch is making on this thread."""
    return getattr(_making, "group", None)


def backend_named(group: "ProcessGroup", name: str) -> Any:
    """What serves as `name` in this group, or None if the group has no such backend."""
    import torch
    from torch.distributed.distributed_c10d import _world

    # Such as "cpu:gloo,cuda:nccl". A rank outside the group has no entry.
    for entry in _world.pg_backend_config.get(group, "").split(","):
        device, _, backend = entry.partition(":")
        if backend == name:
            # A plugin may return a whole ProcessGroup, which has no backend inside.
            return group._get_backend(torch.device(device)) if group._device_types else group
    return None


def _watched(make_group: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make_group)
    def make_and_finish(
        group_size: int,
        group_rank: int,
        global_ranks_in_group: list[int],
        backend: str,
        store: object,
        group_name: str,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        outer = group_in_the_making()
        _making.group = NewGroup(group_name, group_rank, group_size, global_ranks_in_group)
        try:
            leading = (group_size, group_rank, global_ranks_in_group, backend, store, group_name)
            made = make_group(*leading, *args, **kwargs)
        finally:
            _making.group = outer
        for name, finish in _finishers.items():
            if backend_named(made[0], name) is not None:
                finish(made[0])
        return made

    return make_and_finish
