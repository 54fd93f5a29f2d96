"""Running out of descriptors or memory is an error that names the limit, on every rank."""

import os
import re
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from harness.calls import Case, check, check_usable
from harness.errors import blames, raises_naming
from harness.process import everywhere, tcp_store
from harness.rank import join_world, meet

MIB = 1 << 20


@contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextmanager
def spare_descriptors(count):
    with limited(resource.RLIMIT_NOFILE, 512):
        held = []
        try:
            while True:
                held.append(os.dup(0))
        except OSError:
            for _ in range(count):
                os.close(held.pop())
        try:
            yield
        finally:
            for descriptor in held:
                os.close(descriptor)


def spare_memory(count):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return limited(resource.RLIMIT_AS, pages * resource.getpagesize() + count)


def outcome_of_joining(store):
    """The error from forming the world and first using it, or None."""
    try:
        join_world(store=store)
        check_usable()
    except dist.DistBackendError as error:
        return str(error)
    return None


def sweep(job, short_rank, restrictions):
    """For each restriction of one rank in turn, every rank's outcome."""
    address = job.hosts[0].address if job.hosts else "127.0.0.1"

    def body(rank, size):
        store, outcomes = tcp_store(rank, address), []
        # Python needs descriptors for what a first group imports. This one opens no connection.
        dist.init_process_group("ucc_rs", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()
        for number, restrict in enumerate(restrictions):
            prefixed = dist.PrefixStore(str(number), store)
            meet(f"ready {number}")
            if rank == short_rank:
                with restrict():
                    outcomes.append(outcome_of_joining(prefixed))
            else:
                outcomes.append(outcome_of_joining(prefixed))
            meet(f"tried {number}")
            if dist.is_initialized():
                dist.destroy_process_group()
            dist.distributed_c10d._world.group_count = 0
        meet("done")
        return outcomes

    return list(zip(*job.run(body), strict=True))


def assert_failures_name(limit, short_rank, rounds):
    assert all(rounds[0]) and not any(rounds[-1]), rounds
    for outcomes in filter(any, rounds):
        for outcome in outcomes:
            assert re.search(rf"rank {short_rank} .*{limit}", outcome or ""), outcomes


@everywhere(4)
def test_any_shortage_of_descriptors_while_forming_is_named(fresh, placement):
    counts = [*range(10), 20, 64, 68, 72, 80, 90, 200]
    restrictions = [lambda count=count: spare_descriptors(count) for count in counts]
    rounds = sweep(fresh(placement, join=False), 1, restrictions)
    assert_failures_name(r"`ulimit -n` \(now 512\)", 1, rounds)


@everywhere(4)
def test_a_limit_on_file_size_is_named(fresh, placement):
    sizes = [4096, resource.RLIM_INFINITY]
    restrictions = [lambda size=size: limited(resource.RLIMIT_FSIZE, size) for size in sizes]
    job = fresh(placement, join=False)
    assert_failures_name(r"`ulimit -f` \(now 4096", 2, sweep(job, 2, restrictions))


@everywhere(4)
def test_a_lack_of_address_space_for_a_new_group_is_named(fresh, placement):
    def body(rank, size):
        def make():
            with blames(1, "ulimit -v"):
                check_usable(dist.new_group())

        check_usable()
        if rank == 1:
            with spare_memory(2 * MIB):
                make()
        else:
            make()
        check_usable(dist.new_group())

    fresh(placement).run(body)


@everywhere(2)
def test_a_lack_of_memory_for_a_calls_dense_copy_is_named(fresh, placement):
    def body(rank, size):
        check(Case("all_reduce", shape=(MIB,)))
        strided = torch.empty(64 * MIB)[::2]
        with spare_memory((32 if rank == 1 else 1024) * MIB), blames(1, "ulimit -v"):
            dist.all_reduce(strided)

    fresh(placement).run(body)


def test_a_file_store_without_a_descriptor_names_the_limit(fresh):
    def body(rank, size):
        with spare_descriptors(0), raises_naming(dist.DistBackendError, "ulimit -n"):
            dist.new_group()

    fresh(1).run(body)


@pytest.mark.slow
@everywhere(8)
def test_64_groups_of_8_ranks_fit_under_1024_descriptors(fresh, placement):
    def body(rank, size):
        with limited(resource.RLIMIT_NOFILE, 1024):
            join_world()
            groups = [dist.new_group() for _ in range(64)]
            for group in groups:
                total = torch.ones(20_000)
                dist.all_reduce(total, group=group)
                assert total.eq(size).all()
                check(Case("send_recv"), group)
        meet("done")

    fresh(placement, join=False).run(body, seconds=120)
