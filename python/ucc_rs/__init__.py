"""A fast ``torch.distributed`` backend: ``dist.init_process_group(backend="ucc_rs")``.

Importing this package registers the backend. It builds nothing, starts no thread and does not
import PyTorch: if PyTorch is not loaded yet, the registration happens when it is.
"""

import typing as _typing

from . import _import_hook, _registration, megatron
from ._describe import describe
from ._empty import empty

__all__ = ["Options", "describe", "empty", "megatron", "ranks", "topology"]

if _typing.TYPE_CHECKING:
    from . import ranks, topology
    from ._shim import Options
else:

    def __getattr__(name: str) -> object:
        # Options derives from a C++ class of PyTorch, so it lives in the shim.
        if name == "Options":
            from ._loader import load_shim

            return load_shim().Options
        if name in ("ranks", "topology"):
            from importlib import import_module

            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_import_hook.when_imported("torch", _registration.register)
