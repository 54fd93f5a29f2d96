"""Sends and receives complete while NCCL's kernel waits for the same peer.

Work that is queued behind that kernel may never run, and a lazy load, a full launch queue or a free
then blocks every thread of the process. So each of these tests fails by hanging.
"""

import random
import time
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
from messages import (
    MIB,
    ROUTES,
    assert_took_the_route_of,
    blank,
    holds,
    message,
    open_routes,
    wait_until,
)

from harness import device, fake_gpu
from harness.calls import Call, Case, check
from harness.rank import reach, wait_for

ON_ONE_QUEUE = tuple(f"{route}-1queue" for route in ROUTES)
HAZARDS = (device.first_launch, device.fill_launch_queue, device.empty_cache)


@pytest.fixture
def job(fresh, placement):
    job = fresh(placement)
    for reason in job.run(lambda rank, size: device.why_no_foreign_all_reduce(), seconds=90):
        if reason:
            pytest.skip(reason)
    return job


def late_peer(sends, receives, hazard):
    """Rank 0 posts its calls and blocks behind NCCL. Only then does rank 1 post its own."""

    def program(rank, size):
        seed = HAZARDS.index(hazard)
        outgoing, incoming = message(3 * MIB, seed + rank), blank(3 * MIB)
        total = torch.tensor([rank + 1.0]).to(device.mine())
        device.stall(0)  # So that filling the queue with this kernel is not also a first launch.
        if rank == 0:
            works = [dist.isend(outgoing, 1)] if sends else []
            works += [dist.irecv(incoming, 1)] if receives else []
            device.foreign_all_reduce(total)
            reach("blocking")
            hazard()
            for work in works:
                work.wait()
        else:
            wait_for("blocking")
            time.sleep(0.03)
            if sends:
                dist.recv(incoming, 0)
            if receives:
                dist.send(outgoing, 0)
            device.foreign_all_reduce(total)
        assert total.item() == 3
        if receives if rank == 0 else sends:
            assert holds(incoming, seed + 1 - rank)

    return program


def run_cold_then_warm(job, *, sends=False, receives=False):
    job.run(late_peer(sends, receives, device.first_launch))
    job.run(lambda rank, size: open_routes(rank))
    for hazard in HAZARDS:
        job.run(late_peer(sends, receives, hazard))
    placement = job.placement
    job.run(lambda rank, size: assert_took_the_route_of(placement))


@pytest.mark.routes(*ROUTES, *ON_ONE_QUEUE)
def test_a_send_beside_nccl_reaches_a_late_receiver(job, placement):
    run_cold_then_warm(job, sends=True)


@pytest.mark.routes(*ROUTES, *ON_ONE_QUEUE)
def test_a_receive_beside_nccl_does_not_hold_up_a_late_sender(job, placement):
    run_cold_then_warm(job, receives=True)


@pytest.mark.routes("cuda_ipc", *ON_ONE_QUEUE)
def test_a_send_and_a_receive_beside_nccl_may_both_be_pending(job, placement):
    run_cold_then_warm(job, sends=True, receives=True)


def random_steps(seed, size):
    """One order for all ranks, as NCCL needs. A step is a list of (source, target, bytes).

    An empty one is an all_reduce on NCCL, and one with several messages is a batch.
    """
    rng = random.Random(seed)
    pairs = [(source, target) for source in range(size) for target in range(size)]
    pairs = [(source, target) for source, target in pairs if source != target]
    for _ in range(30):
        chosen = rng.sample(pairs, rng.choice([0, 0, 1, 1, 1, 2, min(4, len(pairs))]))
        yield [(*pair, 4 * int(2 ** rng.uniform(0, 20))) for pair in chosen]


class Transfer:
    """This rank's end of a message. It is made beforehand, since that waits for the device."""

    def __init__(self, rank, source, target, size, seed):
        self.is_send, self.seed = rank == source, seed
        self.kept = message(size, seed) if self.is_send else blank(size)
        self.tensor = blank(size)
        function, peer = (dist.isend, target) if self.is_send else (dist.irecv, source)
        self.operation = dist.P2POp(function, self.tensor, peer)

    def before_posting(self):
        if self.is_send:
            self.tensor.copy_(self.kept)

    def after_waiting(self):
        if not self.is_send:
            self.kept.copy_(self.tensor)
        self.tensor.zero_()


def post(transfers):
    """Returns the function that waits for them."""
    for transfer in transfers:
        transfer.before_posting()
    first, *others = operations = [transfer.operation for transfer in transfers]
    works = dist.batch_isend_irecv(operations) if others else [first.op(first.tensor, first.peer)]

    def wait():
        for work in works:
            work.wait()
        for transfer in transfers:
            transfer.after_waiting()

    return wait


def random_program(seed):
    def program(rank, size):
        steps = list(random_steps(seed, size))
        transfers, totals = defaultdict(list), {}
        for index, step in enumerate(steps):
            if not step:
                totals[index] = torch.tensor([float(index + rank)]).to(device.mine())
            for place, (source, target, length) in enumerate(step):
                if rank in (source, target):
                    transfers[index].append(
                        Transfer(rank, source, target, length, 4 * index + place)
                    )

        rng, waits = random.Random(f"{seed} {rank}"), defaultdict(list)
        disturbances = [
            device.first_launch,
            device.empty_cache,
            torch.accelerator.synchronize,
            lambda: device.stall(3),
            lambda: time.sleep(0.01),
        ]
        for index in range(len(steps)):
            if index in totals:
                device.foreign_all_reduce(totals[index])
            elif index in transfers:
                due = min(index + rng.choice([0, 1, 2, 5, 30]), len(steps) - 1)
                waits[due].append(post(transfers[index]))
            if rng.random() < 0.5:
                rng.choice(disturbances)()
            for wait in rng.sample(waits[index], len(waits[index])):
                wait()

        for index, total in totals.items():
            assert total.item() == sum(range(index, index + size)), f"seed {seed}, step {index}"
        for index, step in transfers.items():
            assert all(holds(each.kept, each.seed) for each in step), f"seed {seed}, step {index}"

    return program


@pytest.mark.routes(*ON_ONE_QUEUE)
@pytest.mark.routes("cuda_ipc", "cuda_ipc-1queue", "hosts-staged", "hosts-direct", size=3)
def test_random_programs_beside_nccl_end_with_the_right_data(job, placement):
    for turn in range(3):
        job.run(random_program(f"{placement.name} {turn}"))


@pytest.mark.parametrize("route", ["cuda_ipc", "staged"])
def test_beside_nccl_we_take_no_stream_from_the_pool_that_it_draws_from(fresh, route):
    @fresh(device.on_route(route, "fake-nvidia")).run
    def _(rank, size):
        for operation in ("all_reduce", "send_recv", "send_recv"):
            check(Case(operation, (5000,)))
        assert fake_gpu.counters().pool_launches == 0


COLD_COLLECTIVES = [
    Case("all_reduce", (50,), torch.bfloat16),
    Case("all_reduce", (3 * MIB,), torch.float16, "AVG"),
    Case("all_reduce", (MIB,), torch.float64, "MAX"),
    Case("reduce_scatter_tensor", (5000,), torch.int32, "PRODUCT"),
    Case("all_reduce", (40, 50), torch.int64, output_layout="every_other"),
    Case("broadcast", (40, 50), torch.int16, output_layout="padded_rows"),
    Case("all_gather_into_tensor", (40, 50), torch.int8, "SUM", 0, "every_other", "transposed"),
]


@pytest.mark.parametrize("route", ["cuda_ipc", "staged", "hosts-direct"])
def test_beside_nccl_a_collective_allocates_and_loads_on_the_calling_thread(fresh, route):
    @fresh(device.on_route(route, "fake-nvidia", 3)).run
    def _(rank, size):
        # The first one opens the peers' memory, which cannot be done before they have called.
        check(Case("all_reduce", (MIB + 1,)))
        for index, case in enumerate(COLD_COLLECTIVES):
            before, call = len(fake_gpu.background_synchronizations()), Call(case)
            # Rank 0 is first and never waits, so its background threads have to do the work.
            if rank > 0:
                wait_for(index)
            future = call.start("future").future()
            reach(index)
            wait_until(future.done)
            call.finish("future")
            assert fake_gpu.background_synchronizations()[before:] == [], case
