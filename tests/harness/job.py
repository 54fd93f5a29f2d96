"""Starts ranks, hands them functions, and reports those that fail, crash or hang."""

import io
import marshal
import multiprocessing
import os
import pickle
import signal
import time
from multiprocessing.connection import wait
from types import CodeType

import cloudpickle

from harness.hosts import Network
from harness.needs import need_all_for
from harness.rank import join_world, serve

# Ranks are forked from a server that has paid for these imports once.
_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "torch.distributed.pipelining",
        "cloudpickle",
        "pytest",
        "ucc_rs",
    ]
)

# Once one rank has failed, the others are probably waiting for it.
_GRACE_SECONDS = 2


def _load_backend(backend):
    if backend == "ucc_rs":
        import ucc_rs  # noqa: F401 (older PyTorch finds the backend only after this import)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj):
        # cloudpickle drops the file name of code, which a rank's traceback needs.
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def _pickled(function):
    buffer = io.BytesIO()
    _Pickler(buffer).dump(function)
    return buffer.getvalue()


class RankError(AssertionError):
    """Some ranks raised, died or did not answer in time."""


class Job:
    """The processes of one placement. After a failure, the next run starts new ones."""

    def __init__(self, placement, backend, new_folder, *, join=True, link=None):
        need_all_for(placement)
        self.size = placement.size
        self.placement = placement
        self._network = None
        self._backend = backend
        self._new_folder = new_folder
        self._join = join
        self._link = link
        self._folder = None
        self._processes = []
        self._connections = []

    @property
    def network(self):
        """This job's own hosts. They can be changed before the first run starts the ranks."""
        if self._network is None:
            placement = self.placement
            self._network = Network(
                placement.host_count, one_kernel=placement.one_kernel, link=self._link
            )
        return self._network

    @property
    def hosts(self):
        return self.network.hosts if self.placement.host_count else []

    @property
    def pids(self):
        self._ensure_started()
        return [process.pid for process in self._processes]

    def run(self, function, *, seconds=45, dying=()):
        """Calls `function(rank, size)` on every rank, and returns the results in rank order.

        Works as a decorator. The ranks in `dying` must end their process instead of returning.
        """
        __tracebackhide__ = True
        self._ensure_started()
        command = _pickled(function)
        try:
            for connection in self._connections:
                connection.send_bytes(command)
            return self._collect(seconds, dying)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process in self._processes:
            process.kill()
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.join()
            process.close()
            connection.close()
        self._processes, self._connections = [], []
        if self._network is not None:
            self._network.close()
            self._network = None

    def _ensure_started(self):
        __tracebackhide__ = True
        if self._processes:
            return
        self._folder = self._new_folder()
        backend, join = self._backend, self._join
        for rank in range(self.size):
            ours, theirs = _FORK_SERVER.Pipe()
            process = _FORK_SERVER.Process(
                target=serve, args=(theirs, self.placement, self.hosts, rank, backend, self._folder)
            )
            process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

        def prepare(rank, size):
            _load_backend(backend)
            if join:
                join_world()

        # The first group ever made may have to compile the shim.
        self.run(prepare, seconds=240)

    def _collect(self, seconds, dying):
        __tracebackhide__ = True
        deadline = time.monotonic() + seconds
        waiting = {connection: rank for rank, connection in enumerate(self._connections)}
        results, problems = [None] * self.size, {}
        while waiting and (ready := wait(list(waiting), deadline - time.monotonic())):
            for connection in ready:
                rank = waiting.pop(connection)
                results[rank], problem = self._read_answer(rank, rank in dying)
                if problem:
                    problems[rank] = problem
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        problems.update(self._stacks_of(list(waiting.values())))
        if problems:
            raise RankError("\n".join(f"rank {rank} {text}" for rank, text in problems.items()))
        return results

    def _read_answer(self, rank, should_die):
        try:
            succeeded, value = pickle.loads(self._connections[rank].recv_bytes())
        except (EOFError, ConnectionResetError):
            process = self._processes[rank]
            process.join(_GRACE_SECONDS)
            death = f"died with exit code {process.exitcode}\n{self._stack(rank)}"
            return None, None if should_die else death
        if not succeeded:
            return None, f"raised:\n{value}"
        return value, "should have died, but returned" if should_die else None

    def _stacks_of(self, hung):
        for rank in hung:
            if self._processes[rank].is_alive():
                os.kill(self._processes[rank].pid, signal.SIGUSR1)
        if hung:
            time.sleep(0.3)
        return {rank: f"did not finish:\n{self._stack(rank)}" for rank in hung}

    def _stack(self, rank):
        return (self._folder / f"stack-{rank}").read_text()
