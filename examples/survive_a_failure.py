"""Training that loses a rank, goes on with the rest, and takes a new process in its place.

Run it with: python examples/survive_a_failure.py

It starts its own workers, because torchrun stops them all when one dies. The store lives in the
launcher, so any worker may be the one lost, rank 0 included. PyTorch 2.11 cannot reconfigure a
group, so there the survivors use shrink_group, and nobody rejoins.
"""

import argparse
import json
import multiprocessing
import os
import re
import signal
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.distributed_c10d import SHRINK_ABORT, shrink_group
from torch.nn.utils import parameters_to_vector

import ucc_rs  # noqa: F401 (registers the backend)

STEPS = 100
TIMEOUT = timedelta(seconds=60)
CAN_RECONFIGURE = hasattr(dist, "_reconfigure")


def train_one_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    inputs = torch.randn(64, 32)
    targets = inputs @ torch.linspace(-1, 1, 32).unsqueeze(1)
    loss = nn.functional.mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    # A failure raises here, before the step, so the weights are never half updated.
    for parameter in model.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
    optimizer.step()
    return loss.item()


def adopt_state_of_rank_0(model: nn.Module, step: int) -> int:
    """A failed call may have completed on some survivors, which are then one step ahead."""
    state = [step, model.state_dict()]
    dist.broadcast_object_list(state, group_src=0)
    agreed_step, weights = state
    assert isinstance(agreed_step, int) and isinstance(weights, dict)
    model.load_state_dict(weights)
    return agreed_step


class Members:
    """The workers of the group, by rank. Each new list gets the next number, as its uuid."""

    def __init__(self, store: dist.Store, worker: int) -> None:
        self.store = store
        self.workers: list[int] = []
        self.number = 0
        if CAN_RECONFIGURE:
            store.set(f"handle/{worker}", dist._get_reconfigure_handle())

    def change_to(self, workers: list[int]) -> None:
        self.workers, self.number = workers, self.number + 1
        if CAN_RECONFIGURE:
            handles = [self.store.get(f"handle/{worker}").decode() for worker in workers]
            dist._reconfigure(self.number, handles).wait()

    def drop(self, rank: int) -> None:
        if not CAN_RECONFIGURE:
            shrink_group([rank], shrink_flags=SHRINK_ABORT)
        self.change_to(self.workers[:rank] + self.workers[rank + 1 :])

    def admit(self, newcomer: int) -> None:
        self.store.set("invitation", json.dumps([self.number, [*self.workers, newcomer]]))
        self.change_to([*self.workers, newcomer])

    def await_invitation(self) -> None:
        self.number, workers = json.loads(self.store.get("invitation"))
        self.change_to(workers)


def work(worker: int, workers: int, victim: int, port: int) -> None:
    """The worker with the number `workers` replaces the victim."""
    torch.set_num_threads(1)
    torch.manual_seed(worker)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    store = dist.TCPStore("127.0.0.1", port, timeout=TIMEOUT)
    is_newcomer = worker == workers
    # With this flag no rank waits for another, so the newcomer can make the same call.
    flag: dict[str, Any] = {"enable_reconfigure": True} if CAN_RECONFIGURE else {}
    rank = victim if is_newcomer else worker
    dist.init_process_group(
        "ucc_rs", store=store, rank=rank, world_size=workers, timeout=TIMEOUT, **flag
    )
    members = Members(store, worker)
    if is_newcomer:
        members.await_invitation()
        print(f"worker {worker} rejoins for worker {victim}, as rank {dist.get_rank()}", flush=True)
    else:
        members.change_to(list(range(workers)))

    step = adopt_state_of_rank_0(model, 0)
    while step < STEPS:
        if worker == victim and step == STEPS // 2:
            os.kill(os.getpid(), signal.SIGKILL)
        # A longer job would train on until rank 0 finds the newcomer's handle in the store.
        if CAN_RECONFIGURE and step == STEPS * 3 // 4 and workers not in members.workers:
            members.admit(workers)
            adopt_state_of_rank_0(model, step)
        try:
            loss = train_one_step(model, optimizer)
        except dist.DistBackendError as error:
            # Every survivor is told the same first cause, so all exclude the same rank.
            culprit = re.search(r"rank (\d+) \([^)]*\) died", str(error))
            if culprit is None:
                raise
            members.drop(int(culprit[1]))
            step = adopt_state_of_rank_0(model, step)
            if dist.get_rank() == 0:
                print(error, flush=True)
            continue
        step += 1
        if step % 20 == 0 and dist.get_rank() == 0:
            print(f"step {step:3}: loss {loss:.4f} on {dist.get_world_size()} ranks", flush=True)

    checksum = parameters_to_vector(model.parameters()).sum().item()
    sys.stdout.write(f"worker {worker} finished with weights that sum to {checksum!r}\n")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train, lose a rank half-way, and replace it.")
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--victim", type=int, default=1, help="the worker that is killed")
    options = parser.parse_args()
    if options.workers < 2 or not 0 <= options.victim < options.workers:
        parser.error("pass at least 2 workers, and a victim from 0 to one less than that")

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    spawn = multiprocessing.get_context("spawn")
    processes = [
        spawn.Process(target=work, args=(worker, options.workers, options.victim, store.port))
        for worker in range(options.workers + CAN_RECONFIGURE)
    ]
    for process in processes[: options.workers]:
        process.start()
    processes.pop(options.victim).join()
    if CAN_RECONFIGURE:
        processes[-1].start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode != 0 for process in processes))


if __name__ == "__main__":
    main()
