"""Makes a ShardedTensor on one of our groups take its device from its data.

PyTorch assumes a GPU unless the backend is named "gloo". No list of devices corrects that for a
backend that serves both, since a job on the CPU may run on a machine with a GPU.
"""

import functools
from types import SimpleNamespace
from typing import Any

from ._import_hook import when_imported


@functools.cache
def patch_on_import(backend_name: str) -> None:
    when_imported("torch.distributed._shard.sharded_tensor.api", lambda: _patch(backend_name))


def _patch(backend_name: str) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed._shard.sharded_tensor.api import ShardedTensor

    cls: Any = ShardedTensor
    torch_gather, torch_to, torch_device = cls.gather, cls.to, cls.device
    cpu = torch.device("cpu")

    def is_ours(tensor: Any) -> bool:
        group = tensor._process_group
        return cpu in group._device_types and group._get_backend(cpu).name() == backend_name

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
