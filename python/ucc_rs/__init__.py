"""A fast ``torch.distributed`` backend: ``dist.init_process_group(backend="ucc_rs")``.

Importing this package registers the backend. It builds nothing, starts no thread and does not
import PyTorch: if PyTorch is not loaded yet, the registration happens when it is.
"""

import typing as _typing

from . import _import_hook, _registration, megatron
from ._describe import describe
from ._empty import empty
from ._gloo import replace_gloo

__all__ = [
    "Backend",
    "Communicator",
    "Options",
    "describe",
    "empty",
    "megatron",
    "ranks",
    "replace_gloo",
    "topology",
]

if _typing.TYPE_CHECKING:
    from . import ranks, topology
    from ._communicator import Communicator
    from ._shim import Backend, Options
else:

    def __getattr__(name: str) -> object:
        # These derive from C++ classes of PyTorch, so they live in the shim.
        if name in ("Backend", "Options"):
            from ._loader import load_shim

            return getattr(load_shim(), name)
        if name == "Communicator":
            from ._communicator import Communicator

            return Communicator
        if name in ("ranks", "topology"):
            from importlib import import_module

            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_import_hook.when_imported("torch", _registration.register)
