"""Saves PyTorch's Flight Recorder when a job hangs, as NCCL's watchdog does."""

import os
import pickle
from pathlib import Path
from typing import Any

from . import _native
from ._registration import NAME


def _setting(name: str, older_name: str) -> str | None:
    return os.environ.get(name) or os.environ.get(older_name)


def dump() -> None:
    """Write this rank's file for `torchfrtrace`, if the user has said where."""
    prefix = _setting("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
    switch = _setting("TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT") or "1"
    if prefix is None or switch.lower() in ("0", "n", "no", "f", "false"):
        return

    import torch.distributed as dist

    c10d: Any = dist.distributed_c10d
    if not hasattr(c10d, "FlightRecorderHook") or not dist.is_initialized():
        return
    # The file of a rank that also uses NCCL or its like is theirs.
    if any("ccl" in config for config in list(c10d._world.pg_backend_config.values())):
        return
    path = Path(f"{prefix}{dist.get_rank()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The launcher may end this rank at any moment. The analyser skips this name.
        partial = path.with_name(f".{dist.get_rank()}.{os.getpid()}.part")
        partial.write_bytes(pickle.dumps(_recorded()))
        partial.replace(path)
    except OSError as error:
        _native.announce(f"cannot write the Flight Recorder to {path}: {error.strerror}", True)


def _recorded() -> dict[str, Any]:
    from torch._C import _distributed_c10d as c10d

    # For the calls' stacks PyTorch would import its compiler, which takes seconds.
    dumped = c10d._dump_fr_trace(includeStackTraces=False, backend=NAME)
    record: dict[str, Any] = pickle.loads(dumped)
    # The analyser takes sends and receives that have ended well for mismatches, and gives up.
    record["entries"] = [entry for entry in record["entries"] if not entry["is_p2p"]]
    for entry in record["entries"]:
        # The analyser warns of every entry whose library it does not know, and takes this for any.
        entry["profiling_name"] = entry["profiling_name"].replace(f"{NAME}:", "c10d:", 1)
    return record
