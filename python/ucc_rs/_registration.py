"""Makes the backend's name known to ``torch.distributed``."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ._torch_version import is_too_old

if TYPE_CHECKING:
    from torch._C._distributed_c10d import _DistributedBackendOptions

    from ._shim import Backend

NAME = "ucc_rs"


def register() -> None:
    """Register the backend. Both ``import ucc_rs`` and PyTorch's entry point call this."""
    import torch.distributed as dist

    if dist.is_available() and NAME not in dist.Backend.backend_list:
        register_as(NAME, _create)


def register_as(name: str, create: Callable[..., "Backend"]) -> None:
    import torch
    import torch.distributed as dist

    if is_too_old(torch.__version__):
        # The error comes when a group is made, so a job on another backend is not affected.
        dist.Backend.register_backend(name, create, extended_api=True)
        return
    # "cuda" is listed even with no GPU: looking for one may initialise CUDA, and split_group of
    # PyTorch 2.11 asks every group for its "cuda" backend.
    devices = ["cpu", "cuda"]
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type not in devices:
        devices.append(accelerator.type)
    dist.Backend.register_backend(name, create, extended_api=True, devices=devices)

    # PyTorch makes a new backend the default of every device that has none. Undo that, so that
    # only a job that names ucc_rs uses it.
    defaults = dist.Backend.default_device_backend_map
    for device in devices:
        if defaults.get(device) == name:
            del defaults[device]


def _create(group: "_DistributedBackendOptions", options: object) -> "Backend":
    from torch._C import _distributed_c10d as c10d

    from . import _sharded_tensor
    from ._loader import load_shim
    from ._ucx_wheel import register_ucx_wheel

    register_ucx_wheel()
    shim = load_shim()
    if isinstance(options, shim.Options):
        ours = options
    elif options is None or isinstance(options, c10d.Backend.Options):
        # Every backend of a mixed group, such as "cuda:nccl,cpu:ucc_rs", gets the same options.
        ours = None
    else:
        raise TypeError(
            f"pg_options of backend {NAME!r} must be a ucc_rs.Options, not {type(options).__name__}"
        )
    backend: Backend = shim.create(group, ours)
    _sharded_tensor.patch_on_import(NAME)
    return backend
