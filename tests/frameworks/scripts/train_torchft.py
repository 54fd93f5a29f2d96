"""Trains over torchft's process group, and configures it again half-way with the ranks reversed."""

import os

import torch
import torch.distributed as dist
import workload
from torchft import ProcessGroupGloo

flags = workload.flag_parser().parse_args()
clock = workload.Clock()
model = workload.perceptron(flags.width)
optimizer = torch.optim.SGD(model.parameters(), lr=workload.LEARNING_RATE)
store = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
group = ProcessGroupGloo()


def join(quorum, members):
    """Returns the members as the new group sees them."""
    rank, size = members.index(workload.RANK), len(members)
    group.configure(
        f"{store}/quorum{quorum}",
        f"replica{workload.RANK}",
        rank,
        size,
        quorum_id=quorum,
        group_rank=rank,
        group_world_size=size,
        global_ranks=members,
    )
    seen = [torch.tensor(-1) for _ in members]
    dist.all_gather(seen, torch.tensor(workload.RANK), group=group)
    return [int(member) for member in seen]


def train(batches):
    for batch in batches:
        optimizer.zero_grad()
        (workload.loss_of(model, batch) / workload.WORLD_SIZE).backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        for work in [group.allreduce([each], dist.ReduceOp.SUM) for each in gradients]:
            work.wait()
        optimizer.step()
        clock.tick()


batches, half = workload.own_batches(flags), flags.steps // 2
everyone = list(range(workload.WORLD_SIZE))
orders = [join(1, everyone)]
train(batches[:half])
orders.append(join(2, everyone[::-1]))
train(batches[half:])
workload.report({"parameters": workload.flattened(model.parameters()), "orders": orders}, clock)
group.shutdown()
