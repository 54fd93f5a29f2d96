"""What a launcher such as torchrun has told this process."""

import os
from dataclasses import dataclass

from .errors import CommandError


@dataclass(frozen=True)
class Launcher:
    rank: int
    size: int
    local_size: int
    # A launcher that does not number its hosts leaves each rank counted as one.
    host: int
    hosts: int
    is_first_on_host: bool
    master_address: str


def read_launcher() -> Launcher | None:
    """None if this process was started on its own."""
    if "RANK" not in os.environ:
        return None
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if rank >= size:
        raise CommandError(f"RANK ({rank}) must be less than WORLD_SIZE ({size})")
    _number("MASTER_PORT")
    numbers_hosts = "GROUP_WORLD_SIZE" in os.environ
    return Launcher(
        rank=rank,
        size=size,
        local_size=_number("LOCAL_WORLD_SIZE") if "LOCAL_WORLD_SIZE" in os.environ else 1,
        host=_number("GROUP_RANK") if numbers_hosts else rank,
        hosts=_number("GROUP_WORLD_SIZE") if numbers_hosts else size,
        is_first_on_host=not numbers_hosts or _number("LOCAL_RANK") == 0,
        master_address=_text("MASTER_ADDR"),
    )


def _text(name: str) -> str:
    if not os.environ.get(name):
        raise CommandError(f"RANK is set but {name} is not. Use torchrun, or unset RANK.")
    return os.environ[name]


def _number(name: str) -> int:
    text = _text(name)
    if not text.isdecimal():
        raise CommandError(f"{name} must be a whole number, not {text!r}")
    return int(text)
