"""Times the way from a rank's kill to the next right sum on all survivors, beside Gloo.

The ranks sum 1 MiB in a loop. The launcher kills one and, as a job's controller would, names it
in the store. The survivors reconfigure when their call fails, and sum again.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

import ucc_rs  # noqa: F401 (registers the backend)

# Those of Gloo's survivors that are not waiting for the dead rank wait this long.
TIMEOUT = timedelta(seconds=5)
STORE_TIMEOUT = timedelta(seconds=40)
TARGET_MS = 1000


def work(backend: str, rank: int, size: int, port: int) -> None:
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT, enable_reconfigure=True
    )

    def reconfigure(uuid: int, members: list[int]) -> None:
        # Gloo's handles change with each uuid.
        store.set(f"handle/{uuid}/{rank}", dist._get_reconfigure_handle())
        handles = [store.get(f"handle/{uuid}/{each}").decode() for each in members]
        dist._reconfigure(uuid, handles, timeout=STORE_TIMEOUT).wait()

    reconfigure(1, list(range(size)))
    store.set(f"running/{rank}", "")
    with suppress(RuntimeError):
        while True:
            dist.all_reduce(torch.ones(1 << 18))

    victim = int(store.get("victim"))
    reconfigure(2, [each for each in range(size) if each != victim])
    total = torch.ones(1 << 18)
    dist.all_reduce(total)
    ended = time.monotonic()
    store.set(f"ended/{rank}", repr(ended) if (total == size - 1).all() else "a wrong sum")
    # The launcher ends this process. An exit could fail the sum of a slower rank.
    signal.pause()


def recovery_ms(backend: str, size: int, victim: int) -> float:
    store = dist.TCPStore(
        "127.0.0.1", 0, is_master=True, timeout=STORE_TIMEOUT, wait_for_workers=False
    )
    server = multiprocessing.get_context("forkserver")
    ranks = [
        server.Process(target=work, args=(backend, rank, size, store.port)) for rank in range(size)
    ]
    try:
        for process in ranks:
            process.start()
        store.wait([f"running/{rank}" for rank in range(size)])
        time.sleep(0.2)
        killed = time.monotonic()
        ranks[victim].kill()
        store.set("victim", str(victim))
        ends = [float(store.get(f"ended/{rank}")) for rank in range(size) if rank != victim]
        return 1000 * (max(ends) - killed)
    finally:
        for process in ranks:
            process.kill()
            process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[3, 8])
    parser.add_argument("--kills", type=int, default=6)
    options = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", UCC_RS_LOG="error")
    multiprocessing.set_forkserver_preload(["torch", "ucc_rs"])
    print(f"From a kill to the next right sum, in ms. The target for ucc_rs is {TARGET_MS}.")
    print("ranks  backend  median  longest")
    for size in options.ranks:
        for backend in ("ucc_rs", "gloo"):
            times = [recovery_ms(backend, size, kill % size) for kill in range(options.kills)]
            print(f"{size:5}  {backend:7}  {statistics.median(times):6.0f}  {max(times):7.0f}")


if __name__ == "__main__":
    main()
