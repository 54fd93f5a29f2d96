"""A group of two ranks that PyTorch does not know of."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..._registration import create
from ..build import prepare_shim
from ..errors import CommandError


@contextmanager
def open_pair(store: dist.Store, pair: list[int], me: int, timeout: timedelta) -> Iterator[Any]:
    """The backend of the member `me` of `pair`."""
    prepare_shim()
    # init_process_group names a group by a counter, which differs between hosts after a failure.
    backend = create(store, pair.index(me), 2, timeout, "doctor", pair, enable_reconfigure=False)
    try:
        yield backend
    finally:
        backend.shutdown()


def require_intact(is_intact: bool) -> None:
    if not is_intact:
        raise CommandError("data arrived damaged")
