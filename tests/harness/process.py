"""What a test can see of a process, and do to its own."""

import os
import signal
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from harness.placement import ENGINES, on_hosts, one_host
from harness.rank import open_store


def everywhere(size):
    """Runs a test on one host, and on two under each engine. It takes `placement`."""
    hosts = [rank % 2 for rank in range(size)]
    placements = [one_host(size), *(on_hosts(*hosts, engine=engine) for engine in ENGINES)]
    return pytest.mark.parametrize("placement", placements, ids=lambda each: each.name)


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def threads():
    return len(list(Path("/proc/self/task").iterdir()))


def shared_mappings():
    """How often each file, memfd or System V segment is mapped shared."""
    rows = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    return Counter(row[-1] for row in rows if row[1].endswith("s"))


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    tasks = Path(f"/proc/{pid}/task")
    while not all("(stopped)" in path.read_text() for path in tasks.glob("*/status")):
        time.sleep(0.002)


def tcp_store(rank, address="127.0.0.1"):
    """A store that rank 0 hosts. Every rank must ask, once."""
    timeout = timedelta(seconds=60)
    if rank != 0:
        return dist.TCPStore(address, int(open_store().get("port")), timeout=timeout)
    store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False, timeout=timeout)
    open_store().set("port", str(store.port))
    return store


@contextmanager
def ends_by_ctrl_c(after=0.3):
    """The block, which must still be running then, gets SIGINT and raises within a second."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sent = []

    def press():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    timer = threading.Timer(after, press)
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
        assert time.monotonic() - sent[0] < 1
    finally:
        timer.cancel()


def in_forked_child(body):
    """Runs `body` in a child, and fails if it does."""
    child = os.fork()
    if child == 0:
        try:
            body()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
