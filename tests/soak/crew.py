"""The ranks of one placement. Survivors stay for the next round, and victims are replaced."""

import itertools
import multiprocessing
import os
import signal
import time
from dataclasses import dataclass
from multiprocessing.connection import wait

from harness.hosts import Network
from soak.player import Ending, play
from soak.verdict import judge

_FORK_SERVER = multiprocessing.get_context("forkserver")

# Beyond this a rank has hung. It is less than the timeout of a round with a kill.
_PATIENCE = 25
# A process keeps each libucc context that it has used, so none plays for ever.
_ROUNDS_PER_PROCESS = 30


@dataclass(frozen=True)
class Outcome:
    """What the survivors of one fault saw."""

    slowest: float
    checked: int
    verdicts: tuple[str, ...]


@dataclass
class _Member:
    process: multiprocessing.Process
    connection: object
    rounds: int = 0


class Crew:
    def __init__(self, placement, folder):
        self.placement, self._folder = placement, folder
        self._network = Network(placement.host_count) if placement.host_count else None
        self._members, self._store_numbers = {}, itertools.count()

    def play(self, round_):
        """Raises AssertionError for a hang, a crash, a wrong result or a wrong culprit."""
        try:
            return self._play(round_)
        except AssertionError as error:
            logs = "".join(self._log(rank) for rank in self._members)
            self._dismiss(list(self._members))
            raise AssertionError(f"{self.placement.name}, {round_}:\n{error}{logs}") from None

    def close(self):
        self._dismiss(list(self._members))
        if self._network:
            self._network.close()

    def _play(self, round_):
        ranks = range(self.placement.size)
        members = [self._members.get(rank) or self._recruit(rank) for rank in ranks]
        pids = [member.process.pid for member in members]
        # A FileStore uses its file until it is collected, so each round has its own.
        store_path = self._folder / f"store-{next(self._store_numbers)}"
        for member in members:
            member.rounds += 1
            member.connection.send((round_, store_path))
        # The first group ever made may have to compile the shim.
        self._expect("ready", ranks, seconds=240 if members[0].rounds == 1 else _PATIENCE)
        for member in members:
            member.connection.send("go")

        self._expect("under way", round_.victims[:1])
        time.sleep(round_.delay)
        is_stop, began = round_.fault == "stop", time.monotonic()
        for rank in round_.victims:
            os.kill(pids[rank], signal.SIGSTOP if is_stop else signal.SIGKILL)
        survivors = [rank for rank in ranks if rank not in round_.victims]
        endings = self._expect(Ending, survivors)
        verdicts = tuple(judge(round_, self.placement, pids, ending) for ending in endings)
        assert all(ending.at > began for ending in endings), f"early errors: {endings}"
        if is_stop:
            # It checks whatever results it still gets, and then finds that the others have left.
            os.kill(pids[round_.victims[0]], signal.SIGCONT)
            self._expect(Ending, round_.victims)

        gone = {round_.quitter, *([] if is_stop else round_.victims)}
        self._expect("left", [rank for rank in ranks if rank not in gone])
        self._dismiss(r for r in ranks if r in gone or members[r].rounds == _ROUNDS_PER_PROCESS)
        slowest = max(ending.at for ending in endings) - began
        return Outcome(slowest, sum(ending.checked for ending in endings), verdicts)

    def _expect(self, wanted, ranks, seconds=_PATIENCE):
        deadline, answers = time.monotonic() + seconds, {}
        waiting = {self._members[rank].connection: rank for rank in ranks}
        while waiting and (ready := wait(list(waiting), deadline - time.monotonic())):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    answer = answers[rank] = connection.recv()
                except (EOFError, ConnectionResetError):
                    raise AssertionError(f"rank {rank} crashed before {wanted}") from None
                assert wanted in (answer, type(answer)), f"rank {rank}: {answer}"
        for rank in waiting.values():
            os.kill(self._members[rank].process.pid, signal.SIGUSR1)
            time.sleep(0.2)
        assert not waiting, f"ranks {[*waiting.values()]} hang before {wanted}; others: {answers}"
        return list(answers.values())

    def _recruit(self, rank):
        ours, theirs = _FORK_SERVER.Pipe()
        hosts = self._network.hosts if self._network else []
        arguments = (theirs, self.placement, hosts, rank, self._folder / f"log-{rank}")
        process = _FORK_SERVER.Process(target=play, args=arguments, daemon=True)
        process.start()
        theirs.close()
        self._members[rank] = _Member(process, ours)
        return self._members[rank]

    def _dismiss(self, ranks):
        for member in [self._members.pop(rank) for rank in ranks]:
            member.process.kill()
            member.process.join()
            member.connection.close()

    def _log(self, rank):
        path = self._folder / f"log-{rank}"
        text = path.read_text(errors="replace")[-1500:] if path.exists() else ""
        return text and f"\n--- the end of rank {rank}'s output:\n{text}"
