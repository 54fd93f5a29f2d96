"""Checks on error messages that do not depend on their exact wording."""

import re
from contextlib import contextmanager

import pytest
import torch.distributed as dist

from harness.rank import my_placement


@contextmanager
def raises_naming(kind, *words):
    """The block raises `kind`, and its message has each of these patterns as whole words."""
    with pytest.raises(kind) as caught:
        yield caught
    message = str(caught.value)
    for word in words:
        assert re.search(rf"(?<![a-zA-Z0-9])(?:{word})(?![a-zA-Z0-9])", message), (
            f"{word!r} is missing from: {message}"
        )


def blames(rank, *words, world_rank=None):
    """The block raises a DistBackendError that names this rank, its host and these words."""
    host = re.escape(my_placement().host_name(rank if world_rank is None else world_rank))
    return raises_naming(dist.DistBackendError, f"rank {rank}", host, *words)
