"""What differs between the supported versions of PyTorch."""

import inspect
import re
from pathlib import Path

import torch
import torch.distributed as dist

HAS_SET_TIMEOUT = hasattr(dist, "set_timeout")
MONITORED_BARRIER_IS_GLOO_ONLY = "only implemented for GLOO" in inspect.getsource(
    dist.monitored_barrier
)
SPLIT_NEEDS_A_DEVICE = "No device associated" in inspect.getsource(dist.split_group)

_DEBUG_WRAPPER = (
    Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/ProcessGroupWrapper.hpp"
).read_text()
# The checker of TORCH_DISTRIBUTED_DEBUG=DETAIL passes these on to no backend.
DEBUG_CHECKER_LACKS = {
    operation
    for operation, method in [
        ("gather_single", r"\bgather_single\("),
        ("coalescing_all_gather", r"gather_(into_tensor|single)_coalesced\("),
        ("coalescing_reduce_scatter", r"reduce_scatter_(tensor|single)_coalesced\("),
    ]
    if not re.search(method, _DEBUG_WRAPPER)
}
HAS_RECONFIGURE = hasattr(dist, "_reconfigure")
