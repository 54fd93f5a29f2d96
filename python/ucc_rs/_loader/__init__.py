"""Loads the C++ shim, compiling it first if this PyTorch has none yet.

PyTorch's C++ ABI changes with each release, so the shim ships as source.
"""

import atexit
import importlib.util
import sys
import threading
from types import ModuleType

from .cache import ensure_built
from .errors import ShimError

_MODULE = "ucc_rs._shim"
_loading = threading.Lock()


def load_shim() -> ModuleType:
    """The shim for the running PyTorch. Raises ShimError if it cannot be built or loaded."""
    with _loading:
        if _MODULE not in sys.modules:
            sys.modules[_MODULE] = _load()
        return sys.modules[_MODULE]


def _load() -> ModuleType:
    # The shim has no run path. It binds by soname to libtorch and the Rust library, both of
    # which the cache module has imported.
    path = ensure_built()
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec is not None and spec.loader is not None, "a .so file always has a loader"
    try:
        shim = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(shim)
    except ImportError as error:
        raise ShimError(
            f"cannot load the ucc_rs shim: {error}. Delete {path} and run `ucc-rs build`."
        ) from error
    atexit.register(shim.finalize)
    return shim
