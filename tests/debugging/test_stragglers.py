"""What `describe` says of who waited for whom."""

import time

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.calls import Case, check
from harness.rank import meet

PAUSE = 0.4


def waiting(group):
    return ucc_rs.describe(group)["waiting"]


@pytest.mark.alone
@pytest.mark.every_cluster
@pytest.mark.ranks(3, 4)
def test_every_rank_learns_which_came_last_whatever_the_algorithm(world):
    cases = [("barrier", 1), ("all_to_all", 1), ("reduce", 1), ("broadcast", 1 << 18)]
    cases += [("all_reduce", 1), ("all_reduce", 1 << 19), ("all_gather", 1)]

    def body(rank, size):
        group, found = dist.new_group(), []
        for number, (operation, count) in enumerate(cases):
            dist.barrier(group)
            time.sleep(PAUSE * (rank == number % size))
            check(Case(operation, shape=(count,)), group=group)
            before = waiting(group)
            # A call is counted in the next.
            dist.barrier(group)
            found.append((before, waiting(group)))
        dist.destroy_process_group(group)
        return found

    by_rank = world.run(body)
    for rank, found in enumerate(by_rank):
        for number, (before, after) in enumerate(found):
            late = number % world.size
            counted = [
                new - old for new, old in zip(after["came_last"], before["came_last"], strict=True)
            ]
            assert counted == [int(each == late) for each in range(world.size)], cases[number]
            assert after["delay_seconds"][late] - before["delay_seconds"][late] > PAUSE / 2
            waited = after["collective_seconds"] - before["collective_seconds"]
            assert waited == 0 if rank == late else waited > PAUSE / 2
            assert after["delay_seconds"] == by_rank[0][number][1]["delay_seconds"]


@pytest.mark.deadline
@pytest.mark.only("2ranks", "1+1+1-native")
def test_a_wait_for_a_message_counts_and_the_time_before_it_does_not(world):
    def body(rank, size):
        group = dist.new_group()
        work = dist.irecv(torch.ones(1), 1, group) if rank == 0 else None
        time.sleep(3 * PAUSE)
        meet("waits")
        if rank == 0:
            work.wait()
        elif rank == 1:
            time.sleep(PAUSE)
            dist.send(torch.ones(1), 0, group)
        seconds = waiting(group)["message_seconds"]
        dist.destroy_process_group(group)
        return seconds

    assert PAUSE / 2 < world.run(body)[0] < 3 * PAUSE


@pytest.mark.alone
@pytest.mark.only("3ranks", "2+2-native")
@pytest.mark.parametrize("slow", [None, 1])
def test_ddp_names_its_slow_rank_and_else_nobody(world, slow):
    def body(rank, size):
        group = dist.new_group()
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(4, 4), process_group=group
        )
        for _ in range(100):
            time.sleep(0.063 if rank == slow else 0.06)
            model(torch.ones(4)).sum().backward()
        named = waiting(group)["stragglers"]
        dist.destroy_process_group(group)
        return named

    assert world.run(body) == [[] if slow is None else [slow]] * world.size
