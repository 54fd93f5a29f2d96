"""Finds the UCX that the extras ``ucx`` and ``ucx-cu12`` install."""

import functools
from importlib.machinery import PathFinder
from pathlib import Path

from . import _native


@functools.cache
def register_ucx_wheel() -> None:
    """Tell the engine where the wheel's libraries are, for when the system has no UCX.

    Nothing is imported or loaded: a job on one host never needs them.
    """
    spec = PathFinder.find_spec("libucx")
    for folder in (spec and spec.submodule_search_locations) or ():
        _native.add_fallback_library_folder(str(Path(folder) / "lib"))
