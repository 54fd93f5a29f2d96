"""This process's data-, pipeline-, context- and tensor-parallel ranks, for people and profilers.

Each function takes a `source`, which is one of:

- a `DeviceMesh` with named dimensions;
- the module `megatron.core.parallel_state`;
- accelerate's `ParallelismConfig`;
- a mesh such as "pp=2,dp=-1,tp=2", whose last dimension varies fastest;
- None: Megatron's state if it is initialised, else the variables that `ucc-rs exec` or
  `export_env` set, else one data-parallel dimension.

None of them communicates, so any rank may call them alone.
"""

from ._profilers import annotate
from ._sources import Coordinate, coordinates, export_env

__all__ = ["Coordinate", "annotate", "coordinates", "export_env"]
