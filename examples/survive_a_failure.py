"""Training that loses a rank and goes on with the rest.

Run it with: python examples/survive_a_failure.py

It starts its own workers, because torchrun stops them all when one dies. The store lives in the
launcher, so any worker may be the one lost, rank 0 included.
"""

import argparse
import multiprocessing
import os
import re
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.distributed_c10d import SHRINK_ABORT, shrink_group
from torch.nn.utils import parameters_to_vector

import ucc_rs  # noqa: F401 (registers the backend)

STEPS = 100
TIMEOUT = timedelta(seconds=60)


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


def work(worker: int, workers: int, victim: int, port: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(worker)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    store = dist.TCPStore("127.0.0.1", port, timeout=TIMEOUT)
    dist.init_process_group("ucc_rs", store=store, rank=worker, world_size=workers, timeout=TIMEOUT)

    step = adopt_state_of_rank_0(model, 0)
    while step < STEPS:
        if worker == victim and step == STEPS // 2:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            loss = train_one_step(model, optimizer)
        except dist.DistBackendError as error:
            # Every survivor is told the same first cause, so all exclude the same rank.
            culprit = re.search(r"rank (\d+) \([^)]*\) died", str(error))
            if culprit is None:
                raise
            shrink_group([int(culprit[1])], shrink_flags=SHRINK_ABORT)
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
    parser = argparse.ArgumentParser(description="Train, lose a rank half-way, and go on.")
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--victim", type=int, default=1, help="the worker that is killed")
    options = parser.parse_args()
    if options.workers < 2 or not 0 <= options.victim < options.workers:
        parser.error("pass at least 2 workers, and a victim from 0 to one less than that")

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    spawn = multiprocessing.get_context("spawn")
    processes = [
        spawn.Process(target=work, args=(worker, options.workers, options.victim, store.port))
        for worker in range(options.workers)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    del processes[options.victim]
    sys.exit(any(process.exitcode != 0 for process in processes))


if __name__ == "__main__":
    main()
