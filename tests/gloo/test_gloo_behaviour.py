"""Programs that are correct on Gloo, and that the name "ucc_rs" would refuse."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import ucc_rs
from harness.calls import check_usable
from harness.errors import blames, raises_naming
from harness.gloo import backend_of, join_as_gloo, on_both, runs_on_ucc_rs
from harness.hosts import host_address
from harness.placement import on_hosts
from harness.process import everywhere
from harness.rank import meet, open_store, reach, wait_for


def gloo_job(fresh, where, replaced=True, **overrides):
    job = fresh(where, join=False)

    @job.run
    def _(rank, size):
        join_as_gloo(replaced=replaced, **overrides)
        assert runs_on_ucc_rs() == replaced

    return job


@on_both
@everywhere(2)
def test_a_larger_buffer_takes_the_message_and_keeps_its_tail(fresh, placement, replaced):
    job = gloo_job(fresh, placement, replaced)
    # Whole messages, offered ones, and between hosts those that bypass the frames.
    counts = st.one_of(st.integers(1, 9), st.integers(16_000, 17_000), st.integers(1, 3_000_000))

    @settings(max_examples=15, derandomize=True, deadline=None, database=None)
    @given(counts, counts, st.booleans(), st.sampled_from([0, None]))
    def exchange(count, spare, is_posted_first, source):
        @job.run
        def _(rank, size):
            message, buffer = (
                torch.arange(count, dtype=torch.int32),
                torch.full([count + spare], -1),
            )
            buffer = buffer.int()
            if (rank == 1) != is_posted_first:
                wait_for("posted")
            work = dist.isend(message, 1) if rank == 0 else dist.irecv(buffer, source)
            reach("posted")
            work.wait()
            if rank == 1:
                assert torch.equal(buffer[:count], message) and (buffer[count:] == -1).all()

    exchange()


def test_a_smaller_or_strided_buffer_still_raises_and_is_left_as_it_was(fresh):
    @gloo_job(fresh, 2).run
    def _(rank, size):
        for buffer in (torch.zeros(3), torch.zeros(10)[::2]):
            if rank == 0:
                dist.send(torch.ones(4), 1)
            else:
                with blames(0, "16 bytes"):
                    dist.recv(buffer, 0)
                assert not buffer.any()
        check_usable()


@on_both
def test_a_repeated_output_gets_the_last_ranks_part(fresh, replaced):
    @gloo_job(fresh, 3, replaced).run
    def _(rank, size):
        for count in (2, 400_000):
            own, output = torch.full([count], rank + 1.0), torch.zeros(count)
            dist.all_gather([output] * size, own)
            assert (output == 3).all()
            first, rest = torch.zeros(count), torch.zeros(count)
            dist.gather(own, [first, rest, rest] if rank == 0 else None)
            assert rank != 0 or ((first == 1).all() and (rest == 3).all())
            dist.all_gather([own] * size, own)
            assert (own == 3).all()
        twice = torch.tensor([rank + 1.0])
        backend_of().allreduce_coalesced([twice, twice]).wait()
        assert twice == 6


@on_both
def test_the_input_of_an_async_reduce_scatter_may_be_reused_at_once(fresh, replaced):
    @gloo_job(fresh, 2, replaced).run
    def _(rank, size):
        buffer, outputs = torch.ones(2), torch.zeros(3, 1)
        if rank == 1:
            wait_for("posted")
        works = [dist.reduce_scatter_tensor(outputs[0], buffer, async_op=True)]
        works.append(dist.reduce_scatter(outputs[1], list(buffer.fill_(2).chunk(2)), async_op=True))
        with dist._coalescing_manager(async_ops=True) as region:
            dist.reduce_scatter_tensor(outputs[2], buffer.fill_(3))
        buffer.fill_(100)
        reach("posted")
        for work in (*works, region):
            work.wait()
        assert outputs.flatten().tolist() == [2, 4, 6]


@on_both
def test_the_future_of_all_gather_into_tensor_has_a_tensor_for_each_rank(fresh, replaced):
    @gloo_job(fresh, 2, replaced).run
    def _(rank, size):
        work = dist.all_gather_into_tensor(torch.empty(4), torch.ones(2) * rank, async_op=True)
        assert [part.tolist() for part in work.get_future().wait()] == [[0, 0], [1, 1]]


@on_both
def test_a_receive_from_any_rank_outlasts_one_that_exits_without_a_word(fresh, replaced):
    def body(rank, size):
        value = torch.tensor(rank)
        if rank == 0:
            assert [dist.recv(value), dist.recv(value)] == [1, 2]
            reach("received")
        elif rank == 1:
            dist.send(value, 0)
            reach("exits")
            # As a forked child of multiprocessing does when its function returns.
            os._exit(0)
        else:
            wait_for("exits")
            time.sleep(0.5)
            dist.send(value, 0)
            wait_for("received")

    gloo_job(fresh, 3, replaced).run(body, dying=[1])


@pytest.mark.deadline
@pytest.mark.parametrize(("size", "seconds"), [(2, 600), (3, 1)], ids=["last", "at_the_timeout"])
def test_a_receive_from_any_rank_still_names_the_dead_one(fresh, size, seconds):
    def body(rank, size):
        meet("ready")
        group = dist.new_group(timeout=timedelta(seconds=seconds))
        meet("formed")
        if rank == 1:
            os._exit(0)
        if rank == 0:
            with blames(1, "died"):
                dist.recv(torch.ones(1), group=group)
            reach("raised")
        wait_for("raised")

    gloo_job(fresh, size).run(body, dying=[1])


@on_both
def test_a_dropped_backend_finishes_its_calls(fresh, replaced):
    @gloo_job(fresh, 2, replaced).run
    def _(rank, size):
        store, total = dist.PrefixStore("dropped", open_store()), torch.tensor(rank + 1)
        backend = dist.ProcessGroupGloo(store, rank, size, backend_of().options)
        # Longer than the grace of the name "ucc_rs".
        time.sleep(2.5 * rank)
        work = backend.allreduce(total)
        del backend
        work.wait()
        assert total == 3


@on_both
def test_a_rank_may_pass_several_tensors(fresh, replaced):
    @gloo_job(fresh, 2, replaced).run
    def _(rank, size):
        backend = backend_of()

        def own(dtype=torch.int64):
            return [torch.full([2, 3], 2 * rank + index + 1, dtype=dtype) for index in range(2)]

        def result_of(work):
            return [tensor.to_dense().unique().item() for tensor in work.get_future().wait()]

        options = dist.BroadcastOptions()
        options.rootRank, options.rootTensor = 1, 1
        assert result_of(backend.broadcast(own(), options)) == [4, 4]
        expected = {"SUM": 10, "PRODUCT": 24, "MIN": 1, "MAX": 4, "BAND": 0, "BOR": 7, "BXOR": 4}
        for name, value in expected.items():
            options, tensors = dist.AllreduceOptions(), own()
            options.reduceOp = getattr(dist.ReduceOp, name)
            assert result_of(backend.allreduce(tensors, options)) == [value] * 2, name
            assert all((tensor == value).all() for tensor in tensors)
        assert result_of(backend.allreduce(own(torch.bfloat16))) == [10, 10]
        assert result_of(backend.allreduce([each.to_sparse() for each in own()])) == [10, 10]
        outputs = [own() + own(), own() + own()]
        backend.allgather(outputs, own()).wait()
        assert [[each.unique().item() for each in one] for one in outputs] == [[1, 2, 3, 4]] * 2

        with pytest.raises(RuntimeError):
            backend.allreduce([torch.ones(1), torch.ones(2)])
        with pytest.raises(RuntimeError):
            backend.broadcast([], dist.BroadcastOptions())
        check_usable()


@on_both
@pytest.mark.deadline
def test_a_messages_timeout_counts_only_while_it_is_waited_for(fresh, replaced):
    job = gloo_job(fresh, 2, replaced)

    @job.run
    def _(rank, size):
        meet("ready")
        group = dist.new_group(timeout=timedelta(seconds=1))
        late, patient = torch.zeros(1), torch.zeros(1)
        if rank == 0:
            work = dist.irecv(late, 1, group, tag=1)
            dist.irecv(patient, 1, group, tag=2).wait(timedelta(seconds=30))
            reach("waits")
            work.wait()
            assert late == patient == 1
            with raises_naming(RuntimeError, "rank 1" if replaced else "Timed out"):
                dist.recv(late, 1, group)
            reach("raised")
        else:
            time.sleep(1.5)
            dist.send(torch.ones(1), 0, group, tag=2)
            wait_for("waits")
            dist.send(torch.ones(1), 0, group, tag=1)
            wait_for("raised")


@pytest.mark.deadline
def test_destroying_a_group_does_not_wait_for_ever_for_a_send_that_nobody_waited_for(fresh):
    @gloo_job(fresh, 2).run
    def _(rank, size):
        meet("ready")
        group = dist.new_group(timeout=timedelta(seconds=1))
        if rank == 0:
            work = dist.isend(torch.ones(1_000_000), 1, group)
            dist.destroy_process_group(group)
            with blames(1):
                work.wait()
            reach("destroyed")
        wait_for("destroyed")


@on_both
def test_gloos_options_are_taken(fresh, replaced):
    @fresh(2, join=False).run
    def _(rank, size):
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._threads = timedelta(seconds=41), 3
        options._devices = [gloo.create_device(interface="lo")]
        join_as_gloo(replaced=replaced, pg_options=options)
        backend = gloo(dist.PrefixStore("direct", open_store()), rank, size, options)
        assert runs_on_ucc_rs(backend) == replaced
        assert backend.options._timeout == timedelta(seconds=41)
        assert backend.options.backend == "gloo"
        dist.barrier(group=backend)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=42))
        assert backend_of().options._timeout == timedelta(seconds=42)
        meet("done")


def test_groups_follow_each_other_on_a_store_with_no_prefix_and_spare_its_keys(fresh):
    @fresh(3, join=False).run
    def _(rank, size):
        store = open_store()
        store.set(str(rank), "the program's own")
        # The real Gloo leaves its addresses behind.
        earlier = dist.ProcessGroupGloo(store, rank, size)
        ucc_rs.replace_gloo()
        time.sleep(0.15 * rank)
        backends = [earlier] + [dist.ProcessGroupGloo(store, rank, size) for _ in range(3)]
        assert list(map(runs_on_ucc_rs, backends)) == [False, True, True, True]
        for index, backend in enumerate(backends):
            total = torch.tensor(rank + index)
            backend.allreduce(total).wait()
            assert total == 3 + 3 * index
        assert store.get(str(rank)) == b"the program's own"


class PlainStore(dist.Store):
    """All that Gloo needs of a store."""

    def __init__(self):
        super().__init__()
        self.inner = open_store()

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def add(self, key, amount):
        return self.inner.add(key, amount)

    def wait(self, keys, *timeout):
        self.inner.wait(keys, *timeout)


class StoreLikeEtcds(PlainStore):
    def check(self, keys):
        return self.inner.check(keys)


@pytest.mark.parametrize(("kind", "is_ours"), [(StoreLikeEtcds, True), (PlainStore, False)])
def test_a_store_with_few_methods_serves(fresh, kind, is_ours):
    @fresh(2, join=False).run
    def _(rank, size):
        store = kind()
        join_as_gloo(store=store)
        check_usable()
        assert runs_on_ucc_rs() == is_ours


@pytest.mark.deadline
def test_a_store_that_cannot_append_still_shows_who_never_arrived(fresh):
    @fresh(3, join=False).run
    def _(rank, size):
        store = StoreLikeEtcds()
        meet("ready")
        if rank != 1:
            with raises_naming(dist.DistBackendError, "rank 1 never arrived"):
                ucc_rs.Backend(store, rank, size, timedelta(seconds=1))


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_may_be_threads_of_one_process(fresh, size):
    @fresh(1, join=False).run
    def _(*_):
        ucc_rs.replace_gloo()
        store, totals, ended = dist.HashStore(), {}, threading.Barrier(size)

        def work(rank):
            totals[rank] = torch.tensor(1)
            backend = dist.ProcessGroupGloo(store, rank, size)
            backend.allreduce(totals[rank]).wait()
            ended.wait()

        threads = [threading.Thread(target=work, args=(rank,)) for rank in range(size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert list(totals.values()) == [size] * size


@pytest.mark.parametrize("interface", ["eth0", "eth1"])
def test_gloo_socket_ifname_chooses_the_interface(fresh, interface):
    job = fresh(on_hosts(0, 1), join=False, GLOO_SOCKET_IFNAME=interface, UCX_NET_DEVICES=None)
    for index, host in enumerate(job.hosts):
        job.network.plug(host, "eth1", host_address(index, subnet=1))

    @job.run
    def _(rank, size):
        join_as_gloo()
        check_usable()
        [peer] = ucc_rs.describe()["peers"]
        assert peer["transports"] == [f"tcp/{interface}"]
