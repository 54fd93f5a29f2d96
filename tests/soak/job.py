"""The ranks of one placement. Survivors stay for the next round, and victims are replaced."""

import itertools
import multiprocessing
import os
import signal
import time
from dataclasses import dataclass
from multiprocessing.connection import wait

from harness.hosts import Network
from soak.blame import check_blame
from soak.rank import ProgramEnd, serve

_FORK_SERVER = multiprocessing.get_context("forkserver")

# Beyond this a rank has hung. It is less than the timeout of a round with a kill.
_HANG_SECONDS = 25
# A process keeps each libucc context that it has used, so each is replaced in time.
_ROUNDS_PER_PROCESS = 30


@dataclass(frozen=True)
class Outcome:
    """What the survivors of one fault saw."""

    slowest: float
    checked: int
    blames: tuple[str, ...]


@dataclass
class _RankProcess:
    process: multiprocessing.Process
    connection: object
    rounds: int = 0


class SoakJob:
    def __init__(self, placement, folder):
        self.placement, self._folder = placement, folder
        self._network = Network(placement.host_count) if placement.host_count else None
        self._ranks, self._store_numbers = {}, itertools.count()

    def run(self, round_):
        """Raises AssertionError for a hang, a crash, a wrong result or a wrong culprit."""
        try:
            return self._run(round_)
        except AssertionError as error:
            logs = "".join(self._log(rank) for rank in self._ranks)
            self._kill(list(self._ranks))
            raise AssertionError(f"{self.placement.name}, {round_}:\n{error}{logs}") from None

    def close(self):
        self._kill(list(self._ranks))
        if self._network:
            self._network.close()

    def _run(self, round_):
        ranks = range(self.placement.size)
        processes = [self._ranks.get(rank) or self._start_rank(rank) for rank in ranks]
        pids = [each.process.pid for each in processes]
        # A FileStore uses its file until it is collected, so each round has its own.
        store_path = self._folder / f"store-{next(self._store_numbers)}"
        for each in processes:
            each.rounds += 1
            each.connection.send((round_, store_path))
        # The first group ever made may have to compile the shim.
        self._expect("ready", ranks, seconds=240 if processes[0].rounds == 1 else _HANG_SECONDS)
        for each in processes:
            each.connection.send("go")

        self._expect("under way", round_.victims[:1])
        time.sleep(round_.delay)
        is_stop, began = round_.fault == "stop", time.monotonic()
        for rank in round_.victims:
            os.kill(pids[rank], signal.SIGSTOP if is_stop else signal.SIGKILL)
        survivors = [rank for rank in ranks if rank not in round_.victims]
        ends = self._expect(ProgramEnd, survivors)
        blames = tuple(check_blame(round_, self.placement, pids, end) for end in ends)
        assert all(end.at > began for end in ends), f"early errors: {ends}"
        if is_stop:
            # It checks whatever results it still gets, and then finds that the others have left.
            os.kill(pids[round_.victims[0]], signal.SIGCONT)
            self._expect(ProgramEnd, round_.victims)

        gone = {round_.early_exit, *([] if is_stop else round_.victims)}
        self._expect("left", [rank for rank in ranks if rank not in gone])
        self._kill(r for r in ranks if r in gone or processes[r].rounds == _ROUNDS_PER_PROCESS)
        slowest = max(end.at for end in ends) - began
        return Outcome(slowest, sum(end.checked for end in ends), blames)

    def _expect(self, wanted, ranks, seconds=_HANG_SECONDS):
        deadline, answers = time.monotonic() + seconds, {}
        waiting = {self._ranks[rank].connection: rank for rank in ranks}
        while waiting and (ready := wait(list(waiting), deadline - time.monotonic())):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    answer = answers[rank] = connection.recv()
                except (EOFError, ConnectionResetError):
                    raise AssertionError(f"rank {rank} crashed before {wanted}") from None
                assert wanted in (answer, type(answer)), f"rank {rank}: {answer}"
        for rank in waiting.values():
            os.kill(self._ranks[rank].process.pid, signal.SIGUSR1)
            time.sleep(0.2)
        assert not waiting, f"ranks {[*waiting.values()]} hang before {wanted}; others: {answers}"
        return list(answers.values())

    def _start_rank(self, rank):
        ours, theirs = _FORK_SERVER.Pipe()
        hosts = self._network.hosts if self._network else []
        arguments = (theirs, self.placement, hosts, rank, self._folder / f"log-{rank}")
        process = _FORK_SERVER.Process(target=serve, args=arguments, daemon=True)
        process.start()
        theirs.close()
        self._ranks[rank] = _RankProcess(process, ours)
        return self._ranks[rank]

    def _kill(self, ranks):
        for each in [self._ranks.pop(rank) for rank in ranks]:
            each.process.kill()
            each.process.join()
            each.connection.close()

    def _log(self, rank):
        path = self._folder / f"log-{rank}"
        text = path.read_text(errors="replace")[-1500:] if path.exists() else ""
        return text and f"\n--- the end of rank {rank}'s output:\n{text}"
