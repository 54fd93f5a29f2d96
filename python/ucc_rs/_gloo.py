"""Runs on ucc_rs every group that asks for Gloo.

PyTorch and the frameworks all make such a group by calling the class ``ProcessGroupGloo``, and some
bind that name as they are imported. So the class stays, and gets a metaclass that takes the call.
"""

import os
import sys
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from . import _builtin_names, _registration

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store

_VARIABLE = "UCC_RS_REPLACE_GLOO"
_ON = "groups that ask for Gloo run on ucc_rs. Unset UCC_RS_REPLACE_GLOO to turn that off."
_FALLBACK = "a group stays on the real Gloo:"

# The topics that some rank of the job has logged, or is about to.
_logged: set[str] = set()


def replace_gloo() -> None:
    """Run on ucc_rs every Gloo group that is made from now on, as ``UCC_RS_REPLACE_GLOO=1`` does.

    Call it on every rank. It involves no other rank, and may be called again. It sets that
    variable, so that child processes follow.

    Raises:
        RuntimeError: if PyTorch was built without ``torch.distributed`` or without Gloo.
    """
    install()
    os.environ[_VARIABLE] = "1"


def install() -> None:
    import torch.distributed as dist

    _builtin_names.require_distributed("ucc_rs.replace_gloo")
    if not dist.is_gloo_available():
        raise RuntimeError('ucc_rs.replace_gloo: this PyTorch has no Gloo. Use backend="ucc_rs".')
    gloo: Any = dist.ProcessGroupGloo
    metaclass: Any = type(gloo)
    if metaclass.__module__ == __name__:
        return

    class ReplacedGloo(metaclass):  # type: ignore[misc]
        # A subclass inherits this metaclass, and stays the real Gloo.
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            create = _create if cls is gloo else super().__call__
            return create(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            shim = sys.modules.get("ucc_rs._shim")
            is_stand_in = shim is not None and isinstance(instance, shim.GlooStandIn)
            return (cls is gloo and is_stand_in) or super().__instancecheck__(instance)

    gloo.__class__ = ReplacedGloo
    _builtin_names.take_over("gloo", _set_default_backend)


def _real_gloo(*args: Any, **kwargs: Any) -> Any:
    import torch.distributed as dist

    gloo: Any = dist.ProcessGroupGloo
    return super(type(gloo), gloo).__call__(*args, **kwargs)


def _create(
    store: "Store",
    rank: int,
    size: int,
    timeout: Any = None,
    enable_reconfigure: bool = False,
    *,
    options: Any = None,
) -> Any:
    """Takes the arguments of both of Gloo's constructors. The fourth may be its options."""
    import torch.distributed as dist

    gloo: Any = dist.ProcessGroupGloo
    if isinstance(timeout, gloo._Options.__base__):
        options = timeout
    if options is not None:
        timeout = options._timeout
        enable_reconfigure = getattr(options, "enable_reconfigure", False)
    elif timeout is None:
        timeout = dist.constants.default_pg_timeout

    def make_gloo(store: "Store", rank: int, size: int, timeout: timedelta, reason: str) -> Any:
        # Where some ranks lack the variable, rank 0 may be one of them, so all others speak.
        _log("fallback", f"{_FALLBACK} {reason}", None if _VARIABLE in reason else rank)
        # The options of a backend of ours have no devices.
        if not isinstance(options, gloo._Options):
            return _real_gloo(store, rank, size, timeout)
        fresh = gloo._Options()
        for name in ("_devices", "_threads", "group_name"):
            setattr(fresh, name, getattr(options, name))
        fresh._timeout = timeout
        return _real_gloo(store, rank, size, fresh)

    if not _can_replace(store, rank):
        if isinstance(options, gloo._Options):
            return _real_gloo(store, rank, size, options)
        return _real_gloo(store, rank, size, timeout, *([True] if enable_reconfigure else []))

    group = _builtin_names.group_in_the_making()
    if group is None or (group.rank, group.size) != (rank, size):
        name, global_ranks = getattr(options, "group_name", ""), None
    else:
        name, global_ranks = group.name, group.global_ranks
    backend = _registration.create(
        store, rank, size, timeout, name, global_ranks, enable_reconfigure, make_gloo=make_gloo
    )
    if options is not None:
        backend.options.global_ranks_in_group = options.global_ranks_in_group
    if backend.name() == _registration.NAME:
        _log("on", _ON, rank)
    return backend


def _can_replace(store: "Store", rank: int) -> bool:
    """As far as that shows before any rank is met. The other ranks follow one that cannot."""
    from ._loader import load_shim
    from ._loader.errors import ShimError

    if reason := _need_for_gloo(store):
        _log("fallback", f"{_FALLBACK} {reason}", rank)
        return False
    try:
        load_shim()
    except ShimError as error:
        _log("fallback", f"{_FALLBACK} {error}", None)
        return False
    return True


def _need_for_gloo(store: "Store") -> str | None:
    import torch.distributed as dist

    if os.environ.get("GLOO_DEVICE_TRANSPORT") == "TCP_TLS":
        return "GLOO_DEVICE_TRANSPORT asks for TLS, and ucc_rs does not encrypt."
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    # PyTorch's own stores inherit both methods, and implement them in C++.
    kind: Any = type(store) if isinstance(store, dist.Store) else dist.Store
    if kind.get is not dist.Store.get and kind.check is dist.Store.check:
        return f"its store, a {kind.__name__}, has no method `check`."
    return None


def _log(topic: str, message: str, rank: int | None) -> None:
    """Log a topic once in this process. With this rank's number in the group, once in the job."""
    import torch.distributed as dist

    from . import _native

    if topic in _logged:
        return
    _logged.add(topic)
    if rank not in (0, None):
        return
    # Where the world is not on Gloo, the first group of each rank may be a different one. Only a
    # subgroup asks the world's store, since any other group must work when that is gone.
    group = _builtin_names.group_in_the_making()
    if rank == 0 and group is not None and group.global_ranks:
        store = dist.distributed_c10d._get_default_store()
        if store.add(f"ucc_rs/logged/{topic}", 1) != 1:
            return
    _native.announce(message, is_warning=topic != "on")


def _set_default_backend(group: "ProcessGroup") -> None:
    """Once any plugin is registered, PyTorch 2.11 gives "cpu:gloo" no default backend."""
    if group._get_backend_name() == "undefined":
        group._set_default_backend(group.BackendType.GLOO)
