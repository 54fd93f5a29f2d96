"""Where the ranks of a job run."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Seat:
    """The surroundings of one rank: a network namespace's file, and extra variables."""

    namespace: Path | None = None
    environment: tuple[tuple[str, str], ...] = ()

    def take(self):
        """Moves the calling process here. It must not have opened a socket of its own yet."""
        os.environ.update(self.environment)
        if self.namespace is not None:
            with self.namespace.open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), f"cannot enter {self.namespace}")


@dataclass(frozen=True)
class Placement:
    name: str
    seats: tuple[Seat, ...]

    @property
    def size(self):
        return len(self.seats)

    @property
    def is_one_host(self):
        return len({seat.namespace for seat in self.seats}) == 1


def one_host(size, **environment):
    return Placement(f"{size}ranks", (Seat(environment=tuple(environment.items())),) * size)
