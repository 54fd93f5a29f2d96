"""A group of two ranks that PyTorch does not know of."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from ..._registration import _create
from ..build import prepare_shim
from ..errors import CommandError


@contextmanager
def open_pair(store: dist.Store, pair: list[int], me: int, timeout: timedelta) -> Iterator[Any]:
    """The backend of the member `me` of `pair`."""
    prepare_shim()
    # init_process_group names a group by a counter, which differs between hosts after a failure.
    options: Any = _DistributedBackendOptions()
    options.store, options.timeout = store, timeout
    options.group_rank, options.group_size = pair.index(me), 2
    options.global_ranks_in_group = pair
    options.group_id = "doctor"
    backend: Any = _create(options, None)
    try:
        yield backend
    finally:
        backend.shutdown()


def require_intact(is_intact: bool) -> None:
    if not is_intact:
        raise CommandError("data arrived damaged")
