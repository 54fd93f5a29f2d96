"""Loads the C++ shim, compiling it first if this PyTorch has none yet.

PyTorch's C++ ABI changes with each release, so the shim ships as source. A wheel also carries
it compiled, for a few versions.
"""

import atexit
import importlib.util
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from .. import _flight_recorder
from .._foreign_futures import wrap_callbacks
from .._stacks import read_stacks
from .cache import ensure_built, shim_path
from .errors import ShimError
from .identity import shim_name

SHIPPED = Path(__file__).parent.parent / "_shims"
_MODULE = "ucc_rs._shim"
_loading = threading.Lock()


class _AfterExitHandlers:
    """Runs an action once every exit handler has run, since those may still use their groups.

    `atexit` calls handlers newest first, and drops its references to them only after the last has
    run. That triggers `__del__`.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._is_exiting = False

    def arm(self) -> None:
        # multiprocessing drops the handlers in a forked child without calling them.
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:
            self._action()


def load_shim() -> ModuleType:
    """The shim for the running PyTorch. Raises ShimError if it cannot be built or loaded."""
    with _loading:
        if _MODULE not in sys.modules:
            sys.modules[_MODULE] = _load()
        return sys.modules[_MODULE]


def is_built() -> bool:
    """Whether `load_shim` has a shim to try, in the package or in the cache."""
    return (SHIPPED / shim_name()).exists() or shim_path().exists()


def _load() -> ModuleType:
    shim = _open_shipped_or_cached()
    atexit.register(_AfterExitHandlers(shim.finalize).arm)
    wrap_callbacks(shim.as_foreign)
    shim.on_hang(read_stacks, _flight_recorder.dump)
    return shim


def _open_shipped_or_cached() -> ModuleType:
    # There may be none for this PyTorch, or it may need a newer libstdc++ than this host has.
    with suppress(ImportError):
        return _open(SHIPPED / shim_name())
    path = ensure_built()
    try:
        return _open(path)
    except ImportError as error:
        raise ShimError(
            f"cannot load the ucc_rs shim: {error}. Delete {path} and run `ucc-rs build`."
        ) from error


def _open(path: Path) -> ModuleType:
    # The shim has no run path. It binds by soname to libtorch and the Rust library, both of
    # which the cache module has imported.
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec is not None and spec.loader is not None, "a .so file always has a loader"
    shim = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(shim)
    return shim
