"""Tensors on accelerators take the route that they should, within its memory, and arrive right."""

import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ucc_rs
from harness import device, fake_gpu
from harness.calls import Case, check, check_usable, reduce_op
from harness.errors import raises_naming
from harness.model import FLOATS, dtype_name, reduced, rough_inputs
from harness.needs import need_fake_gpu
from harness.paths import TESTS
from harness.placement import on_hosts
from harness.rank import my_placement
from harness.training import assert_same_parameters, batch, new_model, train

MIB = 2**20


def route_of(placement):
    return placement.name.rpartition("-")[2]


def report(group=None):
    return ucc_rs.describe(group)["devices"]


@pytest.mark.gpus
def test_describe_names_the_route_and_counts_its_traffic(world):
    @world.run
    def _(rank, size):
        group, route = dist.new_group(), route_of(my_placement())
        assert report(group) is None
        check(Case("all_reduce", (2 * MIB,)), group)
        if device.mine().type != "cpu":
            assert report(group)["collectives"]["route"] == route
            assert report(group)["routes"] == {route: {"calls": 1, "bytes": 8 * MIB}}
        for _ in range(2):
            check(Case("send_recv", (1000,)), group, "wait")
            dist.barrier(group)
        if device.mine().type != "cpu":
            assert {peer["route"] for peer in report(group)["peers"]} == {route}
            # The first message each way carries the self-test, and is staged.
            expected = {
                "staged": {"calls": 2, "bytes": 8000},
                route: {"calls": 3, "bytes": 8 * MIB + 8000},
            }
            if route == "staged":
                expected = {route: {"calls": 5, "bytes": 8 * MIB + 16000}}
            assert report(group)["routes"] == expected
        dist.destroy_process_group(group)


@pytest.mark.slow
@pytest.mark.gpus
def test_tensors_larger_than_all_buffers_pass_through_bounded_memory(world):
    @world.run
    def _(rank, size):
        group = dist.new_group()
        check(Case("all_reduce", (17 * MIB + 3,)), group)
        check(Case("batch_isend_irecv", (17 * MIB + 3,)), group)
        for operation in ("all_to_all_single_uneven", "reduce_scatter_tensor", "broadcast"):
            check(Case(operation, (MIB + 3,)), group)
        if device.mine().type != "cpu":
            used = report(group)
            assert used["device_memory"] <= 128 * MIB
            # Beside a rank on the CPU, the self-tests never run, and keep their buffers.
            assert used["pinned_memory"] <= (64 if "mixed" in my_placement().name else 32) * MIB
            assert used["device_memory"] + used["pinned_memory"] > 0
        dist.destroy_process_group(group)


@pytest.mark.gpus("cuda_ipc", "2gpus-staged", "3mixed-staged")
@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
def test_reductions_have_the_bits_of_the_cpu(world, dtype):
    @world.run
    def _(rank, size):
        for count in (50, 200_003):
            inputs = rough_inputs(size, count, dtype)
            for name in ("SUM", "AVG", "PRODUCT"):
                tensor = inputs[rank].to(device.mine(), copy=True)
                dist.all_reduce(tensor, reduce_op(name, rank))
                assert torch.equal(tensor.cpu(), reduced(name, inputs))


@pytest.mark.gpus("2gpus-cuda_ipc", "2gpus-staged")
def test_ddp_matches_one_process(world):
    @world.run
    def _(rank, size):
        def loss(model, step, rank):
            inputs, targets = (part.to(device.mine()) for part in batch(step, rank))
            # On PyTorch 2.11, mse_loss grows its output, which the fake device cannot do.
            return (model(inputs) - targets).square().mean()

        model = DistributedDataParallel(new_model().to(device.mine()))
        train(model, rank, loss=loss)
        assert_same_parameters(model.module.cpu(), train(new_model(), *range(size)))


@pytest.mark.gpus("2gpus-cuda_ipc")
def test_tensors_of_one_call_on_two_devices_are_refused(world):
    @world.run
    def _(rank, size):
        with raises_naming(ValueError, "cpu", "one device"):
            dist.all_gather_into_tensor(torch.zeros(2), torch.ones(1).to(device.mine()))
        check_usable()


def test_moving_data_launches_no_kernel(fresh):
    @fresh(2, TEST_DEVICE="fake-nvidia").run
    def _(rank, size):
        small, large = (torch.ones(count).to(device.mine()) for count in (MIB, 2 * MIB))
        other = torch.empty_like(large)
        before = fake_gpu.accelerator.fake_kernels()
        dist.broadcast(small, 0)
        dist.all_gather_into_tensor(large, small)
        dist.all_to_all_single(other, large)
        (dist.send if rank == 0 else dist.recv)(large, 1 - rank)
        assert fake_gpu.accelerator.fake_kernels() == before
        dist.all_reduce(small)
        assert fake_gpu.accelerator.fake_kernels() > before


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"FAKE_DRIVER_FAULT": "refuse"}, "rank 1.*cuIpcOpenMemHandle.*MAP_FAILED"),
        ({"FAKE_DRIVER_FAULT": "corrupt"}, "wrong bytes"),
        ({"TEST_DEVICE": "fake"}, "rank 1.*not an NVIDIA GPU"),
        ({"UCC_RS_DEVICE_ROUTE": "staged"}, "rank 1.*UCC_RS_DEVICE_ROUTE"),
    ],
    ids=["refused", "corrupt", "other-vendor", "forced"],
)
def test_a_pair_that_cannot_use_ipc_stages_and_says_why(fresh, variables, reason):
    @fresh(2, TEST_DEVICE="fake-nvidia", per_rank={1: variables}).run
    def _(rank, size):
        check(Case("all_reduce", (1000,)))
        check(Case("send_recv", (1000,)))
        dist.barrier()
        for choice in [report()["collectives"], *report()["peers"]]:
            assert choice["route"] == "staged"
            assert re.search(reason, choice["reason"])


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"FAKE_UNIFIED_MEMORY": "1"}, "UCC_RS_DEVICE_ROUTE=direct is not set"),
        ({"UCC_RS_DEVICE_ROUTE": "direct"}, "neither CUDA's nor addressable"),
    ],
    ids=["not-asked-for", "unfit-memory"],
)
def test_between_hosts_direct_needs_consent_and_fit_memory(fresh, variables, reason):
    @fresh(on_hosts(0, 1), TEST_DEVICE="fake", **variables).run
    def _(rank, size):
        check(Case("all_reduce", (2 * MIB,)))
        check(Case("send_recv", (1000,)))
        assert set(report()["routes"]) == {"staged"}
        assert reason in report()["collectives"]["reason"]
        assert reason in report()["peers"][0]["reason"]


@pytest.mark.slow
def test_a_job_on_the_cpu_never_loads_the_driver(tmp_path):
    need_fake_gpu()
    # The driver appears after PyTorch's import, which would load it.
    script = """
import ctypes, os, sys, torch, torch.distributed as dist, ucc_rs
os.symlink(sys.argv[1], os.environ["LD_LIBRARY_PATH"] + "/libcuda.so.1")
has_driver = lambda: sys.argv[1] in open("/proc/self/maps").read()
dist.init_process_group("ucc_rs", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(3))
dist.barrier()
assert ucc_rs.describe()["devices"] is None and not has_driver()
ctypes.CDLL("libcuda.so.1")
assert has_driver() or torch.cuda.is_available()
"""
    (tmp_path / "libfake_runtime.so").symlink_to(fake_gpu.build() / "libfake_runtime.so")
    command = [sys.executable, "-c", script, fake_gpu.build().resolve() / "libcuda.so.1"]
    subprocess.run(command, env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "verdict"),
    [("", "cuda_ipc, as the route passed its self-test"), ("refuse", "staged, as .*MAP_FAILED")],
)
def test_the_doctor_says_which_route_and_why(tmp_path, fault, verdict):
    need_fake_gpu()
    (tmp_path / "sitecustomize.py").write_text("from harness import fake_gpu\nfake_gpu.load()\n")
    variables = {
        "PYTHONPATH": f"{tmp_path}:{TESTS}",
        "TEST_DEVICE": "fake-nvidia",
        "FAKE_DRIVER_FAULT": fault,
        # UCX would take the stand-in for NVIDIA's driver.
        "UCC_RS_LIBRARY_PATH": "",
    }
    command = [sys.executable, "-m", "ucc_rs", "doctor"]
    output = subprocess.check_output(command, env={**os.environ, **variables}, text=True)
    assert re.search(rf"devices +1 of type fake\n +between two ranks here: {verdict}", output)
