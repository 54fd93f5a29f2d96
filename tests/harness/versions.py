"""What differs between the supported versions of PyTorch."""

import inspect

import torch.distributed as dist

HAS_SET_TIMEOUT = hasattr(dist, "set_timeout")
MONITORED_BARRIER_IS_GLOO_ONLY = "only implemented for GLOO" in inspect.getsource(
    dist.monitored_barrier
)
SPLIT_NEEDS_A_DEVICE = "No device associated" in inspect.getsource(dist.split_group)
