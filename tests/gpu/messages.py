"""Messages with known contents, for the tests of sends and receives on a device."""

import time

import torch
import torch.distributed as dist

import ucc_rs
from harness import device

MIB = 2**20
ROUTES = ("cuda_ipc", "staged", "hosts-staged", "hosts-direct")


def content(size, seed):
    """`size` bytes in which no two words are alike, so that a misplaced chunk shows."""
    return torch.arange(size // 4, dtype=torch.int32) + 7919 * (seed + 1)


def message(size, seed):
    return content(size, seed).to(device.mine())


def blank(size):
    return torch.zeros(size // 4, dtype=torch.int32).to(device.mine())


def holds(tensor, seed):
    return torch.equal(tensor.cpu(), content(tensor.nbytes, seed))


def receive_and_check(size, seed, source, **arguments):
    tensor = blank(size)
    dist.recv(tensor, source, **arguments)
    assert holds(tensor, seed)


def deliver(rank, source, size, group=None):
    """One message between ranks 0 and 1."""
    if rank == source:
        dist.send(message(size, 0), 1 - rank, group)
    else:
        receive_and_check(size, 0, source, group=group)


def open_routes(rank, group=None):
    """After a message each way, ranks 0 and 1 have tested their best route."""
    for source in (0, 1):
        deliver(rank, source, 4, group)


def assert_took_the_route_of(placement):
    route = next(name for name in ("cuda_ipc", "direct", "staged") if name in placement.name)
    report = ucc_rs.describe()["devices"]
    assert route in report["routes"], report


def wait_until(condition):
    while not condition():
        time.sleep(0.002)
