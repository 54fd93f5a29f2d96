"""Which rank each file belongs to."""

import re
from collections.abc import Sequence
from pathlib import Path

from ...errors import CommandError
from .events import Recording

_ONE_FILE = "or name one rank's file, which then stands for every rank"


def number_ranks(recordings: Sequence[Recording], paths: Sequence[Path], size: int) -> list[int]:
    """The rank of each file. `size` is the most ranks that any of them tells of."""
    stated = [each.rank for each in recordings if each.rank is not None]
    ranks = stated if len(stated) == len(recordings) else _from_names(paths)
    files: dict[int, Recording] = {}
    for rank, recording in zip(ranks, recordings, strict=True):
        if (other := files.setdefault(rank, recording)) is not recording:
            raise CommandError(
                f"--replay: {other.name} and {recording.name} are both rank {rank}'s. Keep one "
                "file for each rank, from the same steps."
            )
    if len(ranks) < (size := max(size, max(ranks) + 1)):
        missing = next(rank for rank in range(size) if rank not in files)
        raise CommandError(
            f"--replay: the job had {size} ranks, and {len(ranks)} have a file. Add the rest, "
            f"such as rank {missing}'s, {_ONE_FILE}."
        )
    return ranks


def check_count(recorded: int, running: int | None) -> None:
    if running not in (None, recorded):
        raise CommandError(
            f"--replay: the trace has {recorded} ranks, and {running} run. Run {recorded} ranks, "
            f"{_ONE_FILE}."
        )


def _from_names(paths: Sequence[Path]) -> list[int]:
    """The number in the names that is different in each and, of several such, the lowest."""
    numbers = [list(map(int, re.findall(r"[0-9]+", path.name))) for path in paths]
    forwards, backwards = zip(*numbers, strict=False), zip(*map(reversed, numbers), strict=False)
    columns = [column for column in (*forwards, *backwards) if len(set(column)) == len(paths)]
    # A job's files may be too few, but a number far above their count is a pid or a time.
    if not columns or max(lowest := min(columns, key=max)) >= 100 * len(paths):
        raise CommandError(
            f"--replay: {paths[0].name!r} does not say which rank wrote it. Put the rank in each "
            "file's name, as in rank0.json."
        )
    return list(lowest)
