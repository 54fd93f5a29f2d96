"""Reads the trace that --replay names, whatever its format."""

from pathlib import Path

from ..errors import CommandError
from ..launcher import DEFAULT_RANKS
from .basic_trace import read_basic
from .recorded import read_recorded
from .trace import Trace
from .trace_files import Format, find_files


def read_trace(path: Path, ranks: int | None) -> Trace:
    """One file stands for every rank, and a folder or an archive has one for each.

    With no `ranks`, as many run as there are files, or two for a single file.
    """
    with find_files(path) as (files, is_folder):
        for format_ in (Format.PROFILER, Format.EXECUTION):
            if recorded := [file for file in files if file.format is format_]:
                return read_recorded(path, recorded, ranks)
        if not is_folder:
            return read_basic(path, files * (ranks or DEFAULT_RANKS))

        for file in files:
            file.refuse_other_formats()
        named = ((file.path.name.removesuffix(".gz"), file) for file in files)
        numbered = {name: file for name, file in named if name.removesuffix(".json").isdecimal()}
        if not numbered:
            raise CommandError(
                f"--replay: {str(path)!r} has no trace of torch.profiler, no execution trace, and "
                "no 0.json in PARAM's basic format"
            )
        found, ranks = len(numbered), ranks or len(numbered)
        if found != ranks or any(f"{rank}.json" not in numbered for rank in range(ranks)):
            raise CommandError(
                f"--replay: {ranks} ranks need 0.json to {ranks - 1}.json in {str(path)!r}, which "
                f"has {found} numbered files" + (f". Run {found} ranks." if found != ranks else "")
            )
        return read_basic(path, [numbered[f"{rank}.json"] for rank in range(ranks)])
