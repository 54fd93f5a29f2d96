"""What a Work and its future offer, and progress while the caller does something else."""

import gc
import sys
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness.calls import Call, Case, check_usable
from harness.operations import OPERATIONS
from harness.rank import hold_gil_until, reach, wait_for

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_call_progresses_while_its_caller_holds_the_gil(world, operation):
    @world.run
    def _(rank, size):
        # Many chunks, so the peer cannot finish on what the posting itself has sent.
        call = Call(Case(operation, (600_001,)))
        if rank == 0:
            call.start("wait")
            reach("posted")
            hold_gil_until("finished")
            call.finish("wait")
        else:
            wait_for("posted")
            call.start("wait").finish("wait")
            reach("finished")


def test_a_blocking_call_lets_other_threads_run(world):
    @world.run
    def _(rank, size):
        if rank == 0:
            threading.Timer(0.2, reach, ["thread ran"]).start()
        else:
            wait_for("thread ran")
        check_usable()


def test_no_python_runs_inside_a_collective(world):
    @world.run
    def _(rank, size):
        tensor, group, functions = torch.ones(100_000), dist.group.WORLD, []
        sys.setprofile(lambda frame, event, _: event == "call" and functions.append(frame.f_code))
        group.allreduce([tensor]).wait()
        sys.setprofile(None)
        assert functions == []
        assert tensor.eq(size).all()


def test_a_work_is_pending_until_the_last_rank_calls(world):
    @world.run
    def _(rank, size):
        tensor = torch.ones(4)
        if rank == 1:
            wait_for("looked")
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            assert not work.is_completed()
            assert not work.get_future().done()
            reach("looked")
        assert work.wait()
        assert work.is_completed()
        assert work.wait()
        assert tensor.eq(size).all()


def test_a_wait_that_times_out_can_be_repeated(world):
    @world.run
    def _(rank, size):
        tensor = torch.ones(4)
        if rank == 1:
            wait_for("timed out")
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            with pytest.raises(RuntimeError, match="all_reduce"):
                work.wait(timedelta(milliseconds=50))
            reach("timed out")
        assert work.wait(timedelta(seconds=30))
        assert tensor.eq(size).all()
        check_usable()


def test_result_and_future_hold_the_output_tensors(world):
    @world.run
    def _(rank, size):
        tensor, gathered = torch.ones(3, 2).t(), torch.empty(size, 2, 3)
        for output, start in [
            (tensor, lambda: dist.all_reduce(tensor, async_op=True)),
            (tensor, lambda: dist.broadcast(tensor, 0, async_op=True)),
            (gathered, lambda: dist.all_gather_into_tensor(gathered, tensor, async_op=True)),
        ]:
            work = start()
            work.wait()
            for (result,) in (work.result(), work.get_future().wait()):
                assert result.data_ptr() == output.data_ptr()
                assert result.eq(size).all()


def test_a_callback_runs_although_nobody_waits(world):
    @world.run
    def _(rank, size):
        seen, called = [], threading.Event()

        def record(future):
            seen.append(future.value()[0].clone())
            called.set()

        if rank == 1:
            wait_for("attached")
        dist.all_reduce(torch.ones(4), async_op=True).get_future().add_done_callback(record)
        reach("attached")
        called.wait()
        assert seen[0].eq(size).all()


def test_callbacks_may_wait_for_further_collectives(world):
    def reduce_again(depth):
        def callback(future):
            (tensor,) = future.value()
            further = dist.all_reduce(tensor, async_op=True).get_future()
            return (further.then(reduce_again(depth - 1)) if depth else further).wait()

        return callback

    @world.run
    def _(rank, size):
        first = dist.all_reduce(torch.ones(50_000), async_op=True).get_future()
        (tensor,) = first.then(reduce_again(10)).wait()
        assert tensor.eq(size**12).all()


def test_calls_from_callbacks_pair_up_whatever_each_ranks_timing(world):
    def reduce_tenfold(future):
        return dist.all_reduce(future.value()[0] * 10, async_op=True).get_future().wait()

    @world.run
    def _(rank, size):
        # Rank 0 posts everything before any callback can run. Rank 1 lets each callback run first.
        futures = []
        if rank == 1:
            wait_for("posted")
        for value in range(1, 6):
            work = dist.all_reduce(torch.tensor([value]), async_op=True)
            futures.append(work.get_future().then(reduce_tenfold))
            if rank == 1:
                futures[-1].wait()
        reach("posted")
        assert [future.wait()[0].item() for future in futures] == [40, 80, 120, 160, 200]


@pytest.mark.parametrize("count", [4, 1_000_003])
def test_dropping_a_work_and_its_tensors_is_safe(world, count):
    @world.run
    def _(rank, size):
        if rank == 0:
            dist.all_reduce(torch.ones(count), async_op=True)
            dist.all_reduce(torch.ones(count, 2)[:, 0], async_op=True)
            dist.irecv(torch.empty(count), 1)
            gc.collect()
            # These would take over the memory of the calls, had it been freed.
            litter = [torch.full((count,), 7.0) for _ in range(8)]
            reach("dropped")
            dist.barrier()
            assert all(tensor.eq(7).all() for tensor in litter)
        else:
            wait_for("dropped")
            for _ in range(2):
                tensor = torch.ones(count)
                dist.all_reduce(tensor)
                assert tensor.eq(2).all()
            dist.send(torch.ones(count), 0)
            dist.barrier()


def test_a_dropped_work_still_fills_its_tensor_and_then_lets_go_of_it(world):
    @world.run
    def _(rank, size):
        released = threading.Event()

        class Memory(bytearray):
            def __del__(self):
                released.set()

        tensor = torch.frombuffer(Memory(400_000), dtype=torch.int32).fill_(1)
        dist.all_reduce(tensor, async_op=True)
        dist.barrier()
        assert tensor.eq(size).all()
        del tensor
        assert released.wait(20)
