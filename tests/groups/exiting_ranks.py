"""Runs a pair of ranks for each way of ending, and prints how they exited.

Unlike the harness's ranks, these leave through the interpreter's whole shutdown. Rank 1 makes no
call that rank 0 waits for, and stays until rank 0 has gone.
"""

import gc
import json
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from harness.hosts import Host
from ucc_rs._loader import cache


def idle():
    pass


def work_in_flight():
    dist.all_reduce(torch.ones(1 << 20), async_op=True)
    dist.isend(torch.ones(1 << 20), 1)
    dist.irecv(torch.ones(4), 1)


def callback_pending():
    dist.all_reduce(torch.ones(4), async_op=True).get_future().then(lambda done: done.value())


def daemon_thread_waiting():
    waits = [lambda: dist.recv(torch.ones(4), 1), dist.barrier]
    threads = [threading.Thread(target=wait, daemon=True) for wait in waits]
    for thread in threads:
        thread.start()
        # A daemon thread that is still inside PyTorch at exit aborts the process, on any backend.
        wait_until_asleep(thread)
    # This one then wakes only when the interpreter is finalizing.
    os.sched_setscheduler(threads[1].native_id, os.SCHED_IDLE, os.sched_param(0))


def wait_until_asleep(thread):
    """One that waits for the GIL would run, and so change its counts, while this one sleeps."""

    def sample():
        lines = Path(f"/proc/self/task/{thread.native_id}/status").read_text().splitlines()
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    while True:
        before = sample()
        time.sleep(0.05)
        if "sleeping" in before[0] and sample() == before:
            return


def exit_3():
    dist.irecv(torch.ones(4), 1)
    sys.exit(3)


def exception():
    work_in_flight()
    raise RuntimeError("the script's own bug")


def ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    dist.recv(torch.ones(4), 1)


def be_rank(rank, ending, hosts, folder):
    signal.alarm(60)
    if hosts:
        Host(**hosts[rank]).enter()
    store = dist.FileStore(str(folder / f"{ending}.store"), -1)
    timeout = timedelta(seconds=60)
    dist.init_process_group("ucc_rs", store=store, rank=rank, world_size=2, timeout=timeout)
    dist.all_reduce(torch.ones(1 << 18))
    if rank == 0:
        (folder / f"{ending}.began").write_text(str(time.monotonic()))
        globals()[ending]()
    else:
        while not (folder / f"{ending}.gone").exists():
            time.sleep(0.01)


def main():
    hosts, folder, endings = json.loads(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    cache.ensure_built()
    # Else each rank's shutdown walks all of PyTorch's objects, and the ranks queue for the cores.
    gc.freeze()
    ranks = {}
    for ending in endings:
        for rank in range(2):
            if (pid := os.fork()) == 0:
                return be_rank(rank, ending, hosts, folder)
            ranks[pid] = ending, rank
    reports = {ending: {"statuses": [None, None]} for ending in endings}
    while ranks:
        pid, status = os.wait()
        ending, rank = ranks.pop(pid)
        reports[ending]["statuses"][rank] = os.waitstatus_to_exitcode(status)
        if rank == 0:
            (folder / f"{ending}.gone").touch()
            began = float((folder / f"{ending}.began").read_text())
            reports[ending]["seconds"] = time.monotonic() - began
    print(json.dumps(reports))


if __name__ == "__main__":
    main()
