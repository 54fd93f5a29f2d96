"""Forks two ranks on one machine, and gives them their device and their groups."""

import faulthandler
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import ucc_rs
from harness import device
from harness.rank import join_world, serve

from .part import settings

MIB = 2**20
Result = TypeVar("Result")


class RankError(Exception):
    """A rank raised, died or did not finish in time."""

    @property
    def summary(self) -> str:
        return str(self).strip().splitlines()[-1]


def placement_for(route: str, per_rank: Sequence[Mapping[str, str | None]] = ()) -> Any:
    """Two ranks on a route of `harness.device.on_route`. None unsets a variable."""
    placement = device.on_route(route, "fake-nvidia" if settings().is_stand_in else "cuda")
    return placement.with_environment({}, dict(enumerate(per_rank)))


def run_ranks(
    function: Callable[[int, int], Result],
    placement: Any,
    *,
    hosts: Sequence[Any] = (),
    seconds: float | None = None,
) -> list[Result]:
    """Calls `function(rank, size)` in new processes, and returns the results in rank order.

    The harness's `Job` would need pytest, and take seconds to start its fork server.
    """
    context = multiprocessing.get_context("fork")
    folder = Path(tempfile.mkdtemp(dir=settings().scratch))
    seconds = seconds and seconds * settings().slowdown
    deadline = seconds and time.monotonic() + seconds

    def as_rank(rank: int, connection: Connection) -> None:
        # A hang then shows in the part's output.
        faulthandler.dump_traceback_later(seconds - 1 if seconds else 25, repeat=True)
        serve(connection, placement, hosts, rank, "gloo", folder)

    processes, waiting, results = [], {}, {}
    try:
        for rank in range(placement.size):
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=as_rank, args=(rank, theirs)))
            processes[rank].start()
            theirs.close()
            ours.send(function)
            waiting[ours] = rank
        connections = list(waiting)
        while waiting:
            if not (ready := wait(list(waiting), deadline and deadline - time.monotonic())):
                raise RankError(f"the ranks did not finish in {seconds} s")
            for connection in filter(ready.__contains__, connections):
                rank = waiting.pop(connection)
                try:
                    has_succeeded, results[rank] = connection.recv()
                except (EOFError, ConnectionResetError):
                    stacks = "".join(path.read_text() for path in folder.glob(f"stack-{rank}"))
                    raise RankError(f"{stacks}\nrank {rank} died") from None
                if not has_succeeded:
                    raise RankError(f"rank {rank} raised:\n{results[rank]}")
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[rank] for rank in range(placement.size)]


def join() -> dist.ProcessGroup:
    """Makes the world on Gloo, and returns a group of both ranks on ucc_rs."""
    join_world()
    return new_group("ucc_rs")


def leave() -> None:
    # Once a peer has left, `describe` no longer has the transports to it.
    meet()
    dist.destroy_process_group()


def new_group(backend: str) -> dist.ProcessGroup:
    group = dist.new_group(backend=backend)
    assert isinstance(group, dist.ProcessGroup), "every rank is a member"
    return group


def synchronize() -> None:
    torch.accelerator.current_stream().synchronize()


def meet() -> None:
    """A barrier on the host. Gloo's own would ask for the current accelerator."""
    dist.all_reduce(torch.zeros(1))


def pattern(size: int, seed: int) -> torch.Tensor:
    """`size` bytes of small whole numbers on the CPU, whose sums are exact."""
    generator = torch.Generator().manual_seed(seed)
    # A prime period shows a chunk that has gone to the wrong place.
    period = torch.randint(1000, (100_003,), generator=generator, dtype=torch.float32)
    return period.repeat(size // period.nbytes + 1)[: size // period.itemsize]


def require_equal(tensor: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    if wrong := int(tensor.cpu().ne(expected).sum()):
        raise AssertionError(f"{what}: {wrong} of {expected.numel()} elements are wrong")


def exchange(group: dist.ProcessGroup, size: int) -> None:
    """Delivers one message each way. A pair chooses its route with the first."""
    for sender in range(2):
        content = pattern(size, sender)
        if group.rank() == sender:
            dist.send(content.to(device.mine()), 1 - sender, group)
        else:
            tensor = torch.zeros_like(content).to(device.mine())
            dist.recv(tensor, sender, group)
            require_equal(tensor, content, "recv")
        synchronize()
        meet()


def route_bytes(group: dist.ProcessGroup, route: str) -> int:
    """How many bytes of GPU tensors this route has carried."""
    count: int = ucc_rs.describe(group)["devices"]["routes"].get(route, {"bytes": 0})["bytes"]
    return count


def peer_route(group: dist.ProcessGroup) -> str:
    """The route of this rank's sends and receives, with the reason for it."""
    peers = ucc_rs.describe(group)["devices"]["peers"]
    return "; ".join(f"`{peer['route']}`, as {peer['reason']}" for peer in peers)
