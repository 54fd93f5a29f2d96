"""Finds the files that --replay names, and tells their formats apart."""

import enum
import gzip
import json
import os
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, cast

from ..errors import CommandError

_HEAD_BYTES = 1 << 20
_ARCHIVES = (".tar", ".tar.gz", ".tgz")
_SUFFIXES = (".json", ".gz", ".et")
_RECORD = "Record the step with torch.profiler, as docs/benchmark.md shows"
_CHAKRA = "Name the execution traces (JSON) that it was converted from, or torch.profiler's"
# The start of each format that users have, and that is not read.
_OTHER_FORMATS = {
    rb"[^\[{]{1,2}\n.\d\.\d|[^\[{]{1,2}\x12.\n": f"Chakra's protobuf. {_CHAKRA}",
    rb'\s*\{\s*"(workload_graph"|version": "[^"]*",\s*"attr")': f"Chakra's own JSON. {_CHAKRA}",
    rb"PK\x03\x04|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed, and not by gzip. Unpack it",
    rb"NVIDIA Tegra Profiler|SQLite format": f"a report of Nsight or another profiler. {_RECORD}",
    rb"\x80[\x02-\x05]": f"a pickle, such as a dump of the Flight Recorder. {_RECORD}",
}


class Format(enum.Enum):
    PROFILER = "torch.profiler's traces"
    EXECUTION = "execution traces"
    # PARAM's basic format, or none at all.
    OTHER = "other files"


_SIGNS = {
    Format.PROFILER: r'"(traceEvents|schemaVersion)"\s*:|^\s*\[[^]]*"ph"\s*:',
    Format.EXECUTION: r'"nodes"\s*:\s*\[\s*\{',
}


@dataclass(frozen=True)
class TraceFile:
    # For a member of an archive, as if that were a folder.
    path: Path
    opener: Callable[[], IO[bytes]]

    def __str__(self) -> str:
        return printable(self.path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with _reading(self.path), self.opener() as file:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if self._is_gzip else file

    @cached_property
    def head(self) -> bytes:
        with self.open() as file:
            return file.read(_HEAD_BYTES)

    @cached_property
    def format(self) -> Format:
        text = self.head.decode(json.detect_encoding(self.head), errors="replace")
        found = (format_ for format_, sign in _SIGNS.items() if re.search(sign, text))
        return next(found, Format.OTHER)

    def refuse_other_formats(self) -> None:
        for start, what in _OTHER_FORMATS.items():
            if re.match(start, self.head, re.DOTALL):
                raise CommandError(f"{self} is {what}.")

    @property
    def _is_gzip(self) -> bool:
        return self.path.suffix.lower() == ".gz"


@contextmanager
def find_files(path: Path) -> Iterator[tuple[list[TraceFile], bool]]:
    """The files that may be traces, and whether `path` holds them, as a folder or an archive."""
    with ExitStack() as stack:
        with _reading(path):
            if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
                inside = filter(Path.is_file, sorted(path.iterdir()))
                files = [TraceFile(each, partial(_open, each)) for each in inside]
            elif path.name.lower().endswith(_ARCHIVES):
                archive = stack.enter_context(tarfile.open(path))
                extract = cast(Callable[[tarfile.TarInfo], IO[bytes]], archive.extractfile)
                members = (member for member in archive if member.isfile())
                files = [TraceFile(Path(f"{path}/{m.name}"), partial(extract, m)) for m in members]
            else:
                files, source = None, path
                # A file is opened more than once, which a pipe does not allow.
                if path.is_fifo():
                    source = Path(stack.enter_context(TemporaryDirectory()), "trace")
                    with _open(path) as pipe, source.open("wb") as copy:
                        shutil.copyfileobj(pipe, copy)
        if files is None:
            yield [TraceFile(path, partial(_open, source))], False
        else:
            yield [file for file in files if _may_be_trace(file.path)], True


def printable(path: Path) -> str:
    return str(path) if str(path).isprintable() else repr(str(path))


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def _may_be_trace(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(_SUFFIXES) and not name.endswith(_ARCHIVES) and not name.startswith(".")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError) as error:
        raise CommandError(f"{printable(path)} cannot be unpacked. Copy it again.") from error
    except OSError as error:
        raise CommandError(f"--replay: cannot read {printable(path)}: {error.strerror}") from error
