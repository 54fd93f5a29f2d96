"""Names a compiled shim by everything that its ABI and its code depend on."""

import hashlib
import os
import re
import sysconfig

import torch

from .compiler import read_sources

# The version of the cache's layout, and of the way in which a shim is compiled.
_FORMAT = 1


def shim_name(*, python_abi: str | None = None, libc: str | None = None) -> str:
    """The file name for the running PyTorch, and by default for the running Python."""
    abi = python_abi or sysconfig.get_config_var("SOABI")
    target = (
        torch.__version__,
        torch.version.git_version,
        torch.compiled_with_cxx11_abi(),
        abi,
        os.uname().machine,
        libc,
    )
    digest = hashlib.sha256(repr((target, sorted(read_sources().items()))).encode())
    readable = re.sub(r"[^\w-]", "_", f"torch{torch.__version__}-{abi}")
    return f"v{_FORMAT}-{readable}-{digest.hexdigest()[:16]}.so"
