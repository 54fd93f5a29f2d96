"""Megatron's own pipeline schedules, on groups that it makes under the name "ucc".

The world group is Gloo's, in the place of NCCL's. So a pipeline group is the first to start UCX,
after Megatron has written its settings.
"""

import os
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness import megatron_gpt as gpt
from harness.hosts import INTERFACE
from harness.megatron_gpt import Schedule
from harness.paths import EXAMPLES
from harness.placement import on_hosts, one_host
from harness.rank import join_world

pytestmark = pytest.mark.megatron

# Megatron overlaps point-to-point calls only in its interleaved schedule.
SCHEDULES = [
    Schedule(chunks, p2p, variable_lengths)
    for chunks, p2p in [
        (1, "batched"),
        (1, "unbatched"),
        (2, "batched"),
        (2, "unbatched"),
        (2, "overlapped"),
    ]
    for variable_lengths in (False, True)
] + [Schedule(2, "prefetched"), Schedule(2, "overlapped", dtype=torch.bfloat16)]


@pytest.fixture(scope="module")
def four_ranks(new_job):
    """One pipeline of four stages, or two pipelines of two."""
    job = new_job(one_host(4), join=False)
    yield job
    job.stop()


@pytest.fixture(scope="module")
def two_hosts(new_job):
    job = new_job(on_hosts(0, 1).with_environment({"GLOO_SOCKET_IFNAME": INTERFACE}), join=False)
    yield job
    job.stop()


def set_up():
    if not dist.is_initialized():
        ucc_rs.megatron.enable()
        join_world(backend="gloo")


def carried(group):
    routes = ucc_rs.describe(group)["routes"]
    return Counter({name: traffic["bytes"] for name, traffic in routes.items()})


def activation_bytes(schedule, stage, stages):
    """A microbatch and its gradient cross both ends of each chunk, but not the model's ends."""
    crossings = 2 * (2 * schedule.chunks - (stage == 0) - (stage == stages - 1))
    values = sum(schedule.lengths) * gpt.BATCH * gpt.HIDDEN * schedule.dtype.itemsize
    shapes = gpt.MICROBATCHES * 3 * torch.int64.itemsize if schedule.variable_lengths else 0
    return crossings * (values + shapes)


def check_against_a_single_stage(schedule, stages, route):
    set_up()
    references = gpt.single_stage(schedule.variable_lengths, schedule.dtype)
    with gpt.pipeline(stages, schedule.chunks) as group:
        replica = gpt.megatron().parallel_state.get_data_parallel_rank()
        before = carried(group)
        losses, gradients = gpt.train_step(schedule, replica)
        stage, traffic = group.rank(), carried(group) - before
        names = [None] * stages
        dist.all_gather_object(names, list(gradients), group)

    expected_losses, expected_gradients = references[replica]
    assert len(set(expected_losses)) == gpt.MICROBATCHES
    assert losses == (expected_losses if stage == stages - 1 else [])
    assert sorted(name for each in names for name in each) == sorted(expected_gradients)
    for name, gradient in gradients.items():
        assert gradient.any() and torch.equal(gradient, expected_gradients[name]), name
    assert traffic == {route: activation_bytes(schedule, stage, stages)}, traffic


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize("stages", [2, 4])
def test_a_pipeline_has_the_losses_and_gradients_of_a_single_stage(four_ranks, stages, schedule):
    four_ranks.run(lambda *_: check_against_a_single_stage(schedule, stages, "shm"), seconds=120)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_a_pipeline_over_tcp_between_hosts_equals_a_single_stage(two_hosts, schedule):
    two_hosts.run(lambda *_: check_against_a_single_stage(schedule, 2, "ucx"), seconds=120)


def test_megatron_leaves_ucx_and_libucc_the_settings_of_the_user(fresh):
    job = fresh(
        on_hosts(0, 1, engine="ucc"),
        GLOO_SOCKET_IFNAME=INTERFACE,
        UCX_NET_DEVICES="eth1",
        join=False,
    )
    for index, host in enumerate(job.hosts):
        job.network.plug(host, "eth1", f"10.77.1.{index + 1}")

    def settings():
        return {name: value for name, value in os.environ.items() if re.match("UCX_|UCC_CL", name)}

    def check(rank, size):
        set_up()
        users = settings()
        with gpt.pipeline(stages=2) as group:
            # A setting that a newer Megatron adds would show here.
            assert settings() == users
            total = torch.full((1 << 20,), rank + 1.0)
            dist.all_reduce(total, group=group)
            assert total.eq(3).all()
            description = ucc_rs.describe(group)
        assert description["routes"]["ucc"]["bytes"] == total.nbytes
        assert description["peers"][0]["transports"] == ["tcp/eth1"]

    job.run(check, seconds=120)
    assert all(host.bytes_sent() < 1 << 20 for host in job.hosts)


def test_the_example_learns_under_torchrun():
    torchrun = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    ranks = "--local-addr 127.0.0.1 --nproc-per-node 2"
    example = EXAMPLES / "megatron_pipeline.py"
    result = subprocess.run(
        [sys.executable, *torchrun.split(), *ranks.split(), example],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses[-1] < losses[0] / 2
    assert re.search(r"route shm: [1-9]", result.stdout)
