"""Writes parallel ranks into PyTorch's traces, NVTX and ITT."""

import functools
from contextlib import suppress
from typing import Any

from ._sources import coordinates

_KEY = "parallel_ranks"

# The label and the JSON that the last call of `annotate` asked for.
_latest = ("", "")


def annotate(source: object = None) -> str:
    """Tell the profilers this process's parallel ranks, and return the label that they show.

    A running PyTorch profiler, and each one that starts later, gets the label as an event and
    the coordinates as the metadata "parallel_ranks". NVTX and ITT get the label as a mark, so
    call it again if their tool starts to record only later.
    """
    import json

    import torch

    global _latest
    found = coordinates(source)
    label = f"{_KEY}: " + " ".join(f"{name}={rank}/{size}" for name, (rank, size) in found.items())
    _latest = (label, json.dumps({name: each._asdict() for name, each in found.items()}))

    _annotate_later_traces()
    _write_to_trace()
    # A build of PyTorch without CUDA or ROCm has only a stub that raises.
    with suppress(RuntimeError):
        torch.cuda.nvtx.mark(label)
    if torch.profiler.itt.is_available():
        torch.profiler.itt.mark(label)
    return label


def _write_to_trace() -> None:
    import torch

    if torch._C._autograd._profiler_type() == torch._C._profiler.ActiveProfilerType.KINETO:
        label, metadata = _latest
        torch.autograd._add_metadata_json(_KEY, metadata)
        with torch.profiler.record_function(label):
            pass


@functools.cache
def _annotate_later_traces() -> None:
    """PyTorch keeps metadata for one trace only, and has no hook for the start of the next."""
    from torch.autograd.profiler import profile

    start: Any = profile._start_trace

    @functools.wraps(start)
    def start_and_annotate(*arguments: Any, **keywords: Any) -> Any:
        result = start(*arguments, **keywords)
        _write_to_trace()
        return result

    profile._start_trace = start_and_annotate  # type: ignore[method-assign]
