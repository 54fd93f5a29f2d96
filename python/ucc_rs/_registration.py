"""Makes the backend's name known to ``torch.distributed``."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._torch_version import is_too_old

if TYPE_CHECKING:
    from datetime import timedelta

    from torch._C._distributed_c10d import Store, _DistributedBackendOptions

    from ._shim import Backend, Options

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


def create(
    store: "Store",
    rank: int,
    size: int,
    timeout: "timedelta",
    name: str,
    global_ranks: list[int] | None,
    enable_reconfigure: bool,
    *,
    options: "Options | None" = None,
    make_gloo: Callable[..., Any] | None = None,
) -> Any:
    """Form a backend. `global_ranks` is empty for a world, and None outside PyTorch's groups.

    With `make_gloo` it stands in for Gloo, and may be what that function returns.
    """
    import torch.distributed as dist

    from ._loader import load_shim
    from ._ucx_wheel import register_ucx_wheel

    register_ucx_wheel()
    return load_shim().create(
        store,
        rank,
        size,
        timeout,
        options=options,
        name=name,
        description="" if global_ranks is None else _description(),
        global_ranks=global_ranks or [],
        # Some frameworks make a second world beside PyTorch's.
        is_standalone=global_ranks is None or (not global_ranks and dist.is_initialized()),
        enable_reconfigure=enable_reconfigure,
        make_gloo=make_gloo,
    )


def _description() -> str:
    """That of the group which PyTorch is making. It tells the backend only once that has formed."""
    import traceback

    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_new_process_group_helper":
            return str(frame.f_locals.get("group_desc") or "")
    return ""


def _create(group: "_DistributedBackendOptions", options: object) -> "Backend":
    from torch._C import _distributed_c10d as c10d

    from . import _sharded_tensor
    from ._loader import load_shim

    if isinstance(options, load_shim().Options):
        ours = options
    elif options is None or isinstance(options, c10d.Backend.Options):
        # Every backend of a mixed group, such as "cuda:nccl,cpu:ucc_rs", gets the same options.
        ours = None
    else:
        raise TypeError(
            f"pg_options of backend {NAME!r} must be a ucc_rs.Options, not {type(options).__name__}"
        )
    backend: Backend = create(
        group.store,
        group.group_rank,
        group.group_size,
        group.timeout,
        group.group_id,
        group.global_ranks_in_group,
        # PyTorch 2.11 cannot reconfigure.
        getattr(group, "enable_reconfigure", False),
        options=ours,
    )
    _sharded_tensor.patch_on_import(NAME)
    return backend
