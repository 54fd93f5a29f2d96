"""Calls on accelerators keep NCCL's order between streams."""

import pytest
import torch
import torch.distributed as dist

from harness import device, fake_gpu
from harness.calls import check_usable
from harness.errors import raises_naming
from harness.rank import reach, wait_for

pytestmark = pytest.mark.deadline

STALL = 150
COUNT = 5000
PAIRS = ("2gpus-cuda_ipc", "2gpus-staged")


def filled(value, count=COUNT):
    return torch.full((count,), float(value))


def sum_of_a_late_input(rank, size):
    tensor = device.late(filled(rank + 1), STALL)
    dist.all_reduce(tensor)
    return tensor.cpu().eq(sum(range(size + 1))).all().item()


def message_from_a_late_sender(rank, size):
    if rank == 0:
        dist.send(device.late(filled(7), STALL), 1)
    if rank != 1:
        return True
    tensor = filled(0).to(device.mine())
    dist.recv(tensor, 0)
    return tensor.clone().cpu().eq(7).all().item()


def sum_whose_input_is_dropped(rank, size):
    """Rank 1 frees its input and fills that memory, while our stream still waits for rank 0."""
    if rank == 0:
        source = device.late(filled(1, 2 * COUNT), STALL)
    else:
        source = filled(2, 2 * COUNT).to(device.mine())
    output = torch.empty(COUNT, device=device.mine())
    work = dist.reduce_scatter_tensor(output, source, async_op=True)
    side = torch.Stream(device.mine())
    with side:
        work.wait()
    del work, source
    torch.empty(2 * COUNT, device=device.mine()).fill_(-1)
    with side:
        return output.cpu().eq(3).all().item()


@pytest.mark.gpus
def test_a_call_starts_after_the_work_on_the_current_stream(world):
    assert all(world.run(sum_of_a_late_input))


@pytest.mark.gpus
def test_wait_orders_the_current_stream_after_the_result(world):
    assert all(world.run(message_from_a_late_sender))


@pytest.mark.gpus(*PAIRS)
def test_the_allocator_cannot_reuse_a_tensor_early(world):
    assert all(world.run(sum_whose_input_is_dropped))


@pytest.mark.parametrize(
    ("sabotage", "scenario"),
    [
        (fake_gpu.OUR_STREAMS_NEVER_WAIT, sum_of_a_late_input),
        (fake_gpu.USER_STREAMS_NEVER_WAIT, message_from_a_late_sender),
        (fake_gpu.NOTHING_IS_RECORDED, sum_whose_input_is_dropped),
    ],
    ids=["wait-for-the-input", "wait-for-the-result", "recording"],
)
def test_these_scenarios_go_wrong_without_the_step_that_they_check(fresh, sabotage, scenario):
    job = fresh(2, TEST_DEVICE="fake-nvidia")
    assert all(job.run(scenario))
    job.run(lambda rank, size: fake_gpu.accelerator.fake_sabotage(sabotage))
    # On a busy machine, a stall may be over before the race has begun.
    assert not all(all(job.run(scenario)) for _ in range(10))


@pytest.mark.gpus(*PAIRS)
def test_a_future_orders_the_stream_that_waits_and_its_callbacks(world):
    @world.run
    def _(rank, size):
        tensor = device.late(filled(rank + 1), STALL * rank)
        future = dist.all_reduce(tensor, async_op=True).get_future()
        doubled = future.then(lambda done: done.value()[0] * 2)
        with torch.Stream(device.mine()):
            assert doubled.wait().cpu().eq(6).all()
        with torch.Stream(device.mine()):
            assert future.wait()[0].cpu().eq(3).all()


@pytest.mark.gpus("2gpus-cuda_ipc")
def test_a_future_does_not_wait_for_later_calls(fresh, placement):
    # Streams that share a hardware queue wait for each other whatever we do.
    @fresh(placement, CUDA_DEVICE_MAX_CONNECTIONS="32").run
    def _(rank, size):
        first, second = (filled(1).to(device.mine()) for _ in range(2))
        side, result = torch.Stream(device.mine()), filled(0).pin_memory()
        work = dist.all_reduce(first, async_op=True)
        work.wait()
        torch.accelerator.synchronize()
        with device.gate():
            dist.all_reduce(second)
            with side:
                result.copy_(work.get_future().wait()[0], non_blocking=True)
            side.synchronize()
        assert result.eq(2).all() and second.cpu().eq(2).all()


@pytest.mark.gpus(*PAIRS)
def test_a_call_on_a_side_stream_follows_that_stream(world):
    @world.run
    def _(rank, size):
        with torch.Stream(device.mine()):
            assert sum_of_a_late_input(rank, size)


@pytest.mark.gpus("2gpus-cuda_ipc")
def test_on_the_ipc_route_wait_does_not_block_the_host_for_the_gpu(world):
    @world.run
    def _(rank, size):
        check_usable()
        tensor = device.late(filled(1), 1500)
        work = dist.all_reduce(tensor, async_op=True)
        work.wait()
        assert not work.is_completed()
        assert tensor.cpu().eq(2).all()
        assert work.is_completed()


@pytest.mark.gpus(*PAIRS)
def test_a_barrier_blocks_the_host_until_the_stream_is_idle(world):
    @world.run
    def _(rank, size):
        check_usable()
        device.stall(STALL)
        event = torch.Event(device.mine())
        event.record()
        dist.barrier()
        assert event.query()


@pytest.mark.gpus(*PAIRS)
def test_a_lone_receive_holds_up_no_stream(world):
    @world.run
    def _(rank, size):
        tensor = filled(rank).to(device.mine())
        if rank == 0:
            work = dist.irecv(tensor, 1)
            assert (filled(2).to(device.mine()) * 2).cpu().eq(4).all()
            reach("computed")
            work.wait()
        else:
            wait_for("computed")
            dist.send(tensor, 0)
        assert tensor.cpu().eq(1).all()


@pytest.mark.gpus(*PAIRS)
def test_receiving_before_sending_on_both_sides_does_not_deadlock(world):
    @world.run
    def _(rank, size):
        for step in range(40):
            count = 1 + step**4
            received = torch.empty(count, device=device.mine())
            sent = device.late(filled(2 * step + rank, count), step % 3)
            for work in [dist.irecv(received, 1 - rank), dist.isend(sent, 1 - rank)]:
                work.wait()
            assert received.cpu().eq(2 * step + 1 - rank).all()


@pytest.mark.gpus("2gpus-cuda_ipc")
def test_a_call_during_graph_capture_is_refused(world):
    @world.run
    def _(rank, size):
        tensor = filled(1).to(device.mine())
        with device.capturing():
            with raises_naming(ValueError, "all_reduce", "captured"):
                dist.all_reduce(tensor)
            with raises_naming(ValueError, "send", "captured"):
                dist.isend(tensor, 1 - rank)
        check_usable()
