"""Checks on error messages that do not depend on their exact wording."""

import re
import socket
from contextlib import contextmanager

import pytest
import torch.distributed as dist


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


def blames(rank, *words):
    """The block raises a DistBackendError that names this rank, its host and these words."""
    host = re.escape(socket.gethostname())
    return raises_naming(dist.DistBackendError, f"rank {rank}", host, *words)
