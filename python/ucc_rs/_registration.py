"""Makes the backend's name known to ``torch.distributed``."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ._import_hook import when_imported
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
        # Making a group then says so, and a job on another backend is left alone.
        dist.Backend.register_backend(name, create, extended_api=True)
        return
    # Also with no GPU: looking for one may initialise CUDA, and split_group of PyTorch 2.11 asks
    # every group for its "cuda" backend.
    devices = ["cpu", "cuda"]
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type not in devices:
        devices.append(accelerator.type)
    dist.Backend.register_backend(name, create, extended_api=True, devices=devices)

    # PyTorch hands a new backend every device that has no default. Only a job that names us
    # should get us.
    defaults = dist.Backend.default_device_backend_map
    for device in devices:
        if defaults.get(device) == name:
            del defaults[device]


def _create(group: "_DistributedBackendOptions", options: object) -> "Backend":
    from torch._C import _distributed_c10d as c10d

    from ._loader import load_shim
    from ._ucx_wheel import offer_ucx_wheel

    offer_ucx_wheel()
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
    _patch_sharded_tensor_on_import()
    return backend


@functools.cache
def _patch_sharded_tensor_on_import() -> None:
    when_imported("torch.distributed._shard.sharded_tensor.api", _patch_sharded_tensor)


def _patch_sharded_tensor() -> None:
    """Make a ShardedTensor on one of our groups take its device from its data.

    PyTorch assumes a GPU unless the backend is named "gloo". No list of devices corrects that for
    a backend that serves both, since a job on the CPU may run on a machine with a GPU.
    """
    import torch
    import torch.distributed as dist
    from torch.distributed._shard.sharded_tensor.api import ShardedTensor

    cls: Any = ShardedTensor
    torch_gather, torch_to, torch_device = cls.gather, cls.to, cls.device
    cpu = torch.device("cpu")

    def is_ours(tensor: Any) -> bool:
        group = tensor._process_group
        return cpu in group._device_types and group._get_backend(cpu).name() == NAME

    def device_type(tensor: Any) -> str:
        shards = [each.metadata for each in tensor.local_shards()]
        shards = shards or tensor.metadata().shards_metadata
        return str(shards[0].placement.device().type) if shards else "cpu"

    def is_on_other_ranks_cpus(tensor: Any) -> bool:
        return not tensor.local_shards() and is_ours(tensor) and device_type(tensor) == "cpu"

    @functools.wraps(torch_gather)
    def gather(self: Any, dst: int = 0, out: Any = None, *args: Any, **kwargs: Any) -> None:
        # With "device:backend" pairs PyTorch picks the CPU, so that all ranks call one backend.
        if is_ours(self) and ":" not in dist.get_backend(self._process_group):
            # The tensors of one call must be on one device, but ranks may differ.
            device = out.device if torch.is_tensor(out) else torch.device(device_type(self))
            self = _Proxy(self, _get_preferred_device=lambda: device)
        torch_gather(self, dst, out, *args, **kwargs)

    @functools.wraps(torch_to)
    def to(self: Any, *args: Any, process_group: Any = None, **kwargs: Any) -> Any:
        if not is_on_other_ranks_cpus(self):
            return torch_to(self, *args, process_group=process_group, **kwargs)
        on_gloo = _Proxy(self, _process_group=SimpleNamespace(_get_backend_name=lambda: "gloo"))
        group = self._process_group if process_group is None else process_group
        result = torch_to(on_gloo, *args, process_group=group, **kwargs)
        return self if result is on_gloo else result

    cls.gather, cls.to = gather, to
    cls.device = property(
        lambda self: cpu if is_on_other_ranks_cpus(self) else torch_device.__get__(self)
    )


class _Proxy:
    """An object with some attributes replaced, which other threads still see unchanged."""

    def __init__(self, target: object, **replaced: object) -> None:
        self._target = target
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)
