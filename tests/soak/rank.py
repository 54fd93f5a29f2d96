"""The inside of a soak's rank: it runs rounds until it is killed."""

import faulthandler
import functools
import gc
import os
import signal
import threading
import time
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

import ucc_rs
from harness import model
from harness.calls import Call, finish
from harness.layouts import Watched
from soak.program import Chain, Collective


@dataclass(frozen=True)
class ProgramEnd:
    """How a rank's program ended."""

    error: str
    is_backend_error: bool
    at: float
    checked: int
    """How many calls had ended with the right result before."""


class _Transfer:
    """One side of a message, used like a `Call`."""

    def __init__(self, message, rank, group):
        self._message, self._group, self._sends = message, group, rank == message.source
        self._expected = model.values((message.count,), torch.float32, None, message.tag)
        self._watched = Watched(self._expected if self._sends else torch.zeros(message.count))

    def start(self, style):
        message, tensor = self._message, self._watched.tensor
        if self._sends:
            self._work = dist.isend(tensor, message.target, self._group, message.tag)
        else:
            source = None if message.from_any else message.source
            self._work = dist.irecv(tensor, source, self._group, message.tag)
        return self

    def finish(self, style):
        finish(self._work, style)
        self._watched.assert_holds(self._expected, str(self._message))


class _Callbacks:
    """One rank's part of a chain, used like a `Call`."""

    def __init__(self, chain, rank, group):
        self._chain, self._stall = chain, chain.stall * (rank in chain.stalling)
        self._first, self._later, *self._posted = (
            Call(case, group) for case in (chain.first, chain.later, *chain.posted)
        )
        self._has_posted_later = threading.Event()

    def start(self, style):
        future = self._first.start("wait").future()
        if self._chain.attaches_last:
            self._post_later()
        self._future = future.then(self._begin)
        for call in self._posted:
            self._future = self._future.then(functools.partial(self._post, call))
        if not self._chain.attaches_last:
            self._post_later()
        return self

    def finish(self, style):
        self._future.wait()
        self._first.finish("wait")
        self._later.finish("future")

    def _post_later(self):
        self._later.start("wait")
        self._has_posted_later.set()

    def _begin(self, done):
        done.value()
        time.sleep(self._stall)
        is_inline = threading.current_thread() is threading.main_thread()
        if not (self._posted or is_inline) and self._has_posted_later.wait(10):
            self._later.finish("wait")

    def _post(self, call, done):
        done.value()
        call.start("blocking").finish("blocking")


def _part_of(call, rank, round_, groups):
    group, is_member = groups[call.group], rank in round_.groups[call.group]
    if isinstance(call, Collective):
        return Call(call.case, group) if is_member else None
    if isinstance(call, Chain):
        return _Callbacks(call, rank, group) if is_member else None
    return _Transfer(call, rank, group) if rank in (call.source, call.target) else None


def _run_program(round_, rank, groups, connection):
    checked = 0
    try:
        for index, (style, calls) in enumerate(round_.batches()):
            if (rank, index) == (round_.victims[0], round_.lead):
                connection.send("under way")
            parts = filter(None, [_part_of(call, rank, round_, groups) for call in calls])
            for part in [part.start(style) for part in parts]:
                part.finish(style)
                checked += 1
    except RuntimeError as error:
        # A future raises a plain RuntimeError with the backend's message.
        is_ours = isinstance(error, dist.DistBackendError) or style in ("future", "callback")
        return ProgramEnd(str(error), is_ours, time.monotonic(), checked)


def _join(round_, rank, placement, store_path):
    timeout = timedelta(seconds=60)
    store = dist.FileStore(str(store_path), -1)
    dist.init_process_group(
        "ucc_rs", store=store, rank=rank, world_size=placement.size, timeout=timeout
    )
    assert ucc_rs.describe()["engine"] == placement.engine
    groups = [dist.new_group(list(members), timeout=timeout) for members in round_.groups[1:]]
    groups.insert(0, dist.group.WORLD)
    for group, members in zip(groups, round_.groups, strict=True):
        if rank in members:
            group.set_timeout(timedelta(seconds=round_.timeout))
    return groups


def serve(connection, placement, hosts, rank, log_path):
    """Answers each round with "ready", a `ProgramEnd` and "left", or with a traceback."""
    # A collection would otherwise copy every page that this process shares with the fork server.
    gc.freeze()
    warnings.simplefilter("ignore", FutureWarning)
    placement.ranks[rank].apply(hosts)
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(log, stream)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log)
    try:
        while True:
            round_, store_path = connection.recv()
            groups = _join(round_, rank, placement, store_path)
            connection.send("ready")
            connection.recv()
            connection.send(_run_program(round_, rank, groups, connection))
            if rank == round_.early_exit:
                os._exit(1)
            dist.destroy_process_group()
            del groups
            connection.send("left")
    except EOFError:
        pass
    except BaseException:
        connection.send(traceback.format_exc())
