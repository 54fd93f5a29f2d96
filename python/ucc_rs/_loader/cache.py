"""The folder of compiled shims, which every process of a user shares.

For each key it holds `KEY.so`, the `KEY.log` of the last build, a `KEY.lock`, and while a build
runs a scratch folder `KEY.tmp-*`. Files get their final name by a rename, so readers need no lock.
A CMake package is a folder under a key of its own.
"""

import fcntl
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from .. import _native
from .compiler import compile_shim
from .errors import ShimError
from .identity import shim_name

_CHOOSE_ANOTHER = "set UCC_RS_CACHE_DIR to a folder of your own"


def ensure_built(workspace: Path | None = None) -> Path:
    """The path of the shim for this PyTorch, compiled now if the cache lacks it.

    A `workspace` keeps the object files, so that the next build compiles only what changed.
    """

    def build(scratch: Path, log: Path) -> Path:
        staged = scratch / "staged.so"
        write_library(staged, compile_shim(workspace or scratch, log=log).read_bytes())
        return staged

    return ensure_entry(shim_path, "the shim", build)


def ensure_entry(
    locate: Callable[[], Path], what: str, build: Callable[[Path, Path], Path]
) -> Path:
    """The file or folder that `locate` names. If it is missing, `build(scratch, log)` makes it."""
    try:
        entry = locate()
        if not entry.exists():
            # The kernel frees this lock if we die.
            with entry.with_suffix(".lock").open("a") as lock:
                # Some cluster file systems have no locks. Each rank then builds: slow, but right.
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    _remove_abandoned_builds(entry)
                if not entry.exists():
                    _build(entry, what, build)
        _require_private(entry)
    except OSError as error:
        raise ShimError(
            f"cannot use the ucc_rs shim cache: {error}. Mend that, or {_CHOOSE_ANOTHER}."
        ) from error
    return entry


def write_library(path: Path, content: bytes | bytearray) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    path.chmod(0o755)


def shim_path() -> Path:
    """Where the shim for this PyTorch is kept, whether or not it has been built."""
    # One home folder often serves both a host and its containers.
    return _open_folder() / shim_name(libc=os.confstr("CS_GNU_LIBC_VERSION"))


def _open_folder() -> Path:
    chosen = _native.cache_dir()
    if chosen is None:
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        try:
            folder = (base if base.is_absolute() else Path.home() / ".cache") / "ucc_rs"
        except RuntimeError as error:
            raise ShimError(f"this user has no home folder: {_CHOOSE_ANOTHER}.") from error
    else:
        folder = Path(os.path.expanduser(chosen))  # noqa: PTH111 (Path's raises with no home)
    # Readable by all, so that a cache filled in a container image serves whoever runs the image.
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    folder = folder.resolve()
    _require_private(folder)
    for above in folder.parents:
        if above.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            raise ShimError(
                f"ucc_rs will not load code from {folder}, since any user can replace it in "
                f"{above}: run `chmod +t` on that, or {_CHOOSE_ANOTHER}."
            )
    return folder


def _require_private(path: Path) -> None:
    """Whoever can change a shim can run code in every job that loads it."""
    status = path.stat()
    if status.st_uid not in (os.geteuid(), 0):
        raise ShimError(
            f"ucc_rs will not load code from {path}, which belongs to another user "
            f"(uid {status.st_uid}): {_CHOOSE_ANOTHER}."
        )
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise ShimError(
            f"ucc_rs will not load code from {path}, which other users can write to: "
            f"run `chmod go-w` on it, or {_CHOOSE_ANOTHER}."
        )


def _remove_abandoned_builds(entry: Path) -> None:
    for scratch in entry.parent.glob(f"{entry.stem}.tmp-*"):
        shutil.rmtree(scratch, ignore_errors=True)


def _build(entry: Path, what: str, build: Callable[[Path, Path], Path]) -> None:
    print(
        f"ucc_rs: compiling {what} for PyTorch {torch.__version__}. "
        "This happens once and takes about a minute.",
        file=sys.stderr,
        flush=True,
    )
    # A new folder each time, because the compilers of a killed builder may still be writing.
    with tempfile.TemporaryDirectory(
        prefix=f"{entry.stem}.tmp-", dir=entry.parent, ignore_cleanup_errors=True
    ) as scratch:
        build(Path(scratch), entry.with_suffix(".log")).replace(entry)
