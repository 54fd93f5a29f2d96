"""Runs Megatron's ``pipeline_model_parallel_comm_backend="ucc"`` on ucc_rs.

Megatron accepts only the names "nccl" and "ucc" there, so this module registers ucc_rs as "ucc".
"""

import functools
import os
from typing import TYPE_CHECKING, Any

from . import _builtin_names, _registration

if TYPE_CHECKING:
    from torch._C._distributed_c10d import _DistributedBackendOptions
    from torch.distributed import ProcessGroup

    from ._shim import Backend

__all__ = ["enable"]

_ALIAS = "ucc"

# Megatron writes these just before it makes its pipeline groups. They tune PyTorch's own UCC
# backend for InfiniBand, and UCX and libucc would take them for the user's.
_MEGATRON_SETTINGS = {
    # UCX cannot start with this on a host that has no InfiniBand.
    "UCX_TLS": "ib,cuda_copy",
    # Even our smallest frames would wait for a handshake.
    "UCX_RNDV_THRESH": "0",
    # It overwrites the user's choice of interface.
    "UCX_NET_DEVICES": "all",
    # It would turn on libucc's transports for accelerators, which we keep off.
    "UCC_CL_BASIC_TLS": "^sharp,nccl",
}


def enable() -> None:
    """Make the backend name "ucc" mean ucc_rs in this process, also if PyTorch has its own UCC.

    Call it on every rank, after setting any ``UCX_*`` variables and before Megatron's
    ``initialize_model_parallel``. It involves no other rank, and may be called again.

    From then on, making a "ucc" group undoes Megatron's changes to the settings of UCX and libucc,
    and raises if the group does not run on ucc_rs.

    Raises:
        RuntimeError: if a "ucc" group already runs on another backend, or PyTorch was built
            without ``torch.distributed``.
    """
    import torch.distributed as dist

    _builtin_names.require_distributed("ucc_rs.megatron.enable")
    c10d: Any = dist.distributed_c10d
    for group in c10d._world.pg_backend_config:
        if other := _other_ucc_backend(group):
            raise RuntimeError(
                f'ucc_rs.megatron.enable: a "ucc" group already runs on {other}. '
                "Call enable() before initialize_model_parallel."
            )

    user_settings = {name: os.environ.get(name) for name in _MEGATRON_SETTINGS}
    _registration.register_as(_ALIAS, functools.partial(_create, user_settings))
    # PyTorch 2.11 asks this before it looks for a plugin. The public dist.is_ucc_available is
    # another reference, and still tells how PyTorch was built.
    c10d.is_ucc_available = lambda: False
    _builtin_names.take_over(_ALIAS, _require_ours)


def _create(
    user_settings: dict[str, str | None], group: "_DistributedBackendOptions", options: object
) -> "Backend":
    # libucc takes its UCX settings from the environment alone. They stay undone, because a later
    # group or a child process may be the first to start UCX.
    for name, user_value in user_settings.items():
        if os.environ.get(name) == _MEGATRON_SETTINGS[name]:
            if user_value is None:
                del os.environ[name]
            else:
                os.environ[name] = user_value
    return _registration._create(group, options)


def _require_ours(group: "ProcessGroup") -> None:
    """If PyTorch ignores our plugin, none of our code runs, so only the new group shows that."""
    if other := _other_ucc_backend(group):
        raise RuntimeError(
            f'ucc_rs.megatron: the new "ucc" group runs on {other}, not on ucc_rs. Turn '
            'TorchComms off, and call enable() after anything else that registers "ucc".'
        )


def _other_ucc_backend(group: "ProcessGroup") -> str | None:
    """The name of the backend that serves as "ucc" in this group, if that is not ucc_rs."""
    backend = _builtin_names.backend_named(group, _ALIAS)
    return None if backend is None or backend.name() == _registration.NAME else str(backend.name())
