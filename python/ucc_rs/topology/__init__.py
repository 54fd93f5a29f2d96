"""Where this process runs: its cores, and the GPU and NIC that are nearest to them.

It works with any backend, and only `check` imports PyTorch. Only `bind` changes anything.
"""

from ._bind import bind
from ._check import Finding, Placement, Report, check
from ._machine import Gpu, Nic, NumaNode, Package, Share, Topology, read, suggested_device

__all__ = [
    "Finding",
    "Gpu",
    "Nic",
    "NumaNode",
    "Package",
    "Placement",
    "Report",
    "Share",
    "Topology",
    "bind",
    "check",
    "read",
    "suggested_device",
]
