"""The fake device has the hazards of a real one, so that the other tests can fail."""

import ctypes
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import pytest
import torch

from harness import device, fake_gpu
from harness.placement import one_host
from harness.rank import meet, open_store, reach, wait_for

MIB = 2**20
OUT_OF_MEMORY, INVALID_VALUE, NO_PEER_ACCESS, ILLEGAL_ADDRESS, REGISTERED = 2, 1, 217, 700, 712
RELAXED = 2


@pytest.fixture(scope="module")
def two_gpus(new_job):
    job = new_job(one_host(2, TEST_DEVICE="fake-nvidia", FAKE_DEVICE_COUNT="2"), join=False)
    yield job
    job.stop()


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def bound_driver():
    driver, context = fake_gpu.driver, c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(byref(context), device.mine().index) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    return driver


def allocate(size):
    address = c_uint64()
    assert bound_driver().cuMemAlloc_v2(byref(address), c_size_t(size)) == 0
    return address


def copy(to, source, size):
    return bound_driver().cuMemcpyAsync(to, source, c_size_t(size), None)


def address_of(tensor):
    return c_uint64(tensor.data_ptr())


def exchange_handles(name, rank, address):
    store, handle = open_store(), IpcHandle()
    assert bound_driver().cuIpcGetMemHandle(byref(handle), address) == 0
    store.set(f"{name}-{rank}", bytes(handle))
    return IpcHandle.from_buffer_copy(store.get(f"{name}-{1 - rank}"))


@contextmanager
def fault(name):
    os.environ["FAKE_DRIVER_FAULT"] = name
    yield
    del os.environ["FAKE_DRIVER_FAULT"]


def threads():
    return ThreadPoolExecutor(
        2, initializer=torch.accelerator.set_device_index, initargs=[device.mine().index]
    )


def recorded():
    event = torch.Event(device.mine())
    event.record()
    return event


def test_a_foreign_kernel_runs_until_its_peer_joins(two_gpus):
    @two_gpus.run
    def _(rank, size):
        tensor = torch.tensor([rank + 1.0]).to(device.mine())
        if rank == 1:
            wait_for("spinning")
        device.foreign_all_reduce(tensor)
        if rank == 0:
            time.sleep(0.02)
            assert not recorded().query()
            reach("spinning")
        device.foreign_all_reduce(tensor)
        assert tensor.item() == 6


@pytest.mark.parametrize(
    "hazard",
    [
        device.first_launch,
        device.fill_launch_queue,
        lambda: torch.empty(1, dtype=torch.int16, device=device.mine()).neg_(),
        lambda: torch.empty(64 * MIB, device=device.mine()),
        lambda: torch.empty(MIB // 4, pin_memory=True),
        lambda: allocate(1),
    ],
    ids=["first", "full", "new_op", "miss", "pinned_miss", "cuMemAlloc"],
)
def test_while_the_device_is_busy_one_threads_call_blocks_the_others(two_gpus, hazard):
    @two_gpus.run
    def _(rank, size):
        torch.empty(1, device=device.mine())
        with threads() as pool, device.gate():
            blocked = pool.submit(hazard)
            # A launch stands for all calls, because PyTorch's event calls would keep the GIL.
            while wait([pool.submit(device.stall, 0)], timeout=0.05).done:
                assert not wait([blocked], timeout=0.005).done
        blocked.result()


@pytest.mark.parametrize("call", ["empty_cache", "synchronize"])
def test_these_calls_wait_for_the_device(two_gpus, call):
    @two_gpus.run
    def _(rank, size):
        torch.empty(8 * MIB, device=device.mine())
        device.stall(50)
        event = recorded()
        getattr(torch.accelerator, call)()
        assert event.query()


def test_warm_calls_do_not_synchronize_and_cold_ones_name_their_thread(two_gpus):
    @two_gpus.run
    def _(rank, size):
        def calls():
            torch.empty(8, dtype=torch.int8, device=device.mine()).abs_().clone()
            torch.empty(8, pin_memory=True)

        calls()
        before = fake_gpu.background_synchronizations()
        with threads() as pool:
            with device.gate():
                pool.submit(calls).result()
            pool.submit(allocate, 1).result()
        assert fake_gpu.background_synchronizations() == [*before, "cuMemAlloc"]


def test_only_a_relaxed_thread_may_query_an_event_during_a_capture(two_gpus):
    @two_gpus.run
    def _(rank, size):
        event = recorded()

        def relaxed_query():
            fake_gpu.driver.cuThreadExchangeStreamCaptureMode(byref(c_int(RELAXED)))
            event.query()

        with threads() as pool, device.capturing():
            pool.submit(relaxed_query).result()
        invalidated = pytest.raises(RuntimeError, match="invalidated by an event query")
        with invalidated, threads() as pool, device.capturing():
            assert "not permitted" in str(pool.submit(event.query).exception())


def test_copies_and_kernels_take_their_stated_time_and_are_counted(two_gpus):
    @two_gpus.run
    def _(rank, size):
        host = torch.ones(1000, dtype=torch.uint8).pin_memory()
        first, second = host.to(device.mine()), host.to(device.mine())
        fake_gpu.set_copy_rates(within_device=100_000, with_host=50_000)
        before, start = fake_gpu.counters(), time.monotonic()
        second.copy_(first)
        for _ in range(100):
            device.stall(0.1)
        host.copy_(second)
        assert time.monotonic() - start >= 0.01 + 0.01 + 0.02
        fake_gpu.set_copy_rates()
        after = fake_gpu.counters()
        assert after.within_device - before.within_device == 1000
        assert after.device_to_host - before.device_to_host == 1000
        assert (after.host_to_device, after.kernels) == (before.host_to_device, before.kernels)


def test_a_created_stream_is_one_of_pytorchs_but_not_of_its_pool(two_gpus):
    @two_gpus.run
    def _(rank, size):
        handle, pooled = c_void_p(), torch.Stream(device.mine())
        assert bound_driver().cuStreamCreateWithPriority(byref(handle), 1, -5) == 0
        created = torch.Stream(handle.value, pooled.device_index, pooled.device_type)
        for stream, launches in [(created, 0), (pooled, 2)]:
            before = fake_gpu.counters().pool_launches
            with stream:
                assert torch.ones(3).to(device.mine()).cpu().eq(1).all()
            assert fake_gpu.counters().pool_launches - before == launches


def test_a_storage_can_be_resized(two_gpus):
    @two_gpus.run
    def _(rank, size):
        tensor = torch.arange(4.0).to(device.mine())
        tensor.untyped_storage().resize_(4 * MIB)
        assert tensor.cpu().tolist() == [0, 1, 2, 3]
        assert tensor.untyped_storage().resize_(0).data_ptr() == 0


def test_the_driver_can_run_out_of_memory_that_pytorch_caches(two_gpus):
    @two_gpus.run
    def _(rank, size):
        torch.empty(8 * MIB, device=device.mine())
        with fault("full_cache"):
            assert bound_driver().cuMemAlloc_v2(byref(c_uint64()), c_size_t(1)) == OUT_OF_MEMORY
            torch.accelerator.empty_cache()
            allocate(1)


def test_registered_memory_has_another_address_and_cannot_overlap(two_gpus):
    @two_gpus.run
    def _(rank, size):
        driver, page, mapped = bound_driver(), mmap.PAGESIZE, c_uint64()
        words = (ctypes.c_uint32 * page).from_buffer(mmap.mmap(-1, 4 * page))
        assert driver.cuMemHostRegister_v2(words, c_size_t(2 * page), 3) == 0
        assert driver.cuMemHostRegister_v2(byref(words, page), c_size_t(page), 3) == REGISTERED
        assert driver.cuMemHostGetDevicePointer_v2(byref(mapped), words, 0) == 0
        assert driver.cuStreamWriteValue32_v2(None, words, 7, 0) == INVALID_VALUE
        assert driver.cuStreamWriteValue32_v2(None, mapped, 7, 0) == 0
        assert driver.cuMemHostUnregister(words) == 0
        assert words[0] == 7


def test_the_path_between_two_devices_can_be_missing_or_broken(two_gpus):
    @two_gpus.run
    def _(rank, size):
        driver, peers, again = bound_driver(), c_uint64(), c_uint64()
        handle = exchange_handles("path", rank, allocate(MIB))
        with fault("no_peer_access"):
            assert driver.cuIpcOpenMemHandle_v2(byref(peers), handle, 1) == NO_PEER_ACCESS
        for address in (peers, again):
            assert driver.cuIpcOpenMemHandle_v2(byref(address), handle, 1) == 0
        assert peers.value == again.value and driver.cuIpcCloseMemHandle(again) == 0

        host, back = (torch.ones(MIB, dtype=torch.uint8).pin_memory() for _ in range(2))
        local = host.to(device.mine())
        with fault("corrupt_between_devices"):
            for source, length, arrives in [(host, MIB, 1), (local, 256, 1), (local, MIB, 0)]:
                assert copy(peers, address_of(source), length) == 0
                assert copy(address_of(back), peers, length) == 0
                torch.accelerator.synchronize()
                assert torch.equal(back, host) == arrives
        assert fake_gpu.counters().contexts == 1


def test_freeing_what_a_peer_has_open_is_a_sticky_error(two_gpus):
    @two_gpus.run
    def _(rank, size):
        mine = allocate(MIB)
        handle = exchange_handles("free", rank, mine)
        assert bound_driver().cuIpcOpenMemHandle_v2(byref(c_uint64()), handle, 1) == 0
        meet("opened")
        assert bound_driver().cuMemFree_v2(mine) == ILLEGAL_ADDRESS
        with pytest.raises(RuntimeError, match="a peer has open"):
            device.stall(0)

    two_gpus.stop()
