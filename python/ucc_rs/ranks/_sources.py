"""Reads parallel ranks from the frameworks, and turns them into variables."""

import math
import os
import sys
from typing import Any, NamedTuple

from .. import _native

_MEGATRON = "megatron.core.parallel_state"
# What follows `get_` in the names of Megatron's functions.
_MEGATRON_DIMENSIONS = {
    "pp": "pipeline_model_parallel",
    "dp": "data_parallel",
    "cp": "context_parallel",
    "tp": "tensor_model_parallel",
    "ep": "expert_model_parallel",
}
_PARTS_OF_DP = ("dp_replicate", "dp_shard")
# In the order of the mesh that accelerate builds.
_ACCELERATE_DIMENSIONS = ("dp_replicate", "dp_shard", "cp", "sp", "tp")


class Coordinate(NamedTuple):
    """This rank's index along one dimension, and that dimension's size."""

    rank: int
    size: int


def coordinates(source: object = None) -> dict[str, Coordinate]:
    """This rank's index along each dimension, as in `{"dp": Coordinate(rank=1, size=2)}`.

    Where there is `dp_replicate` or `dp_shard`, `dp` is the two together.

    Raises:
        ValueError: if the source does not fit this job, or does not hold this rank.
        TypeError: if it is none of the kinds that the module lists.
    """
    found = _read(source)
    if "dp" not in found and found.keys() & _PARTS_OF_DP:
        outer, inner = (found.get(name, Coordinate(0, 1)) for name in _PARTS_OF_DP)
        found["dp"] = Coordinate(outer.rank * inner.size + inner.rank, outer.size * inner.size)
    return found


def export_env(source: object = None) -> dict[str, str]:
    """Set `DP_RANK`, `DP_WORLD_SIZE` and the like in place of any earlier ones, and return them.

    A profiler that started the process has already read its variables: use `ucc-rs exec` for that.
    """
    variables = mesh_variables(source)
    for name in current_mesh_variables():
        os.environ.pop(name, None)
    os.environ.update(variables)
    return variables


def mesh_variables(source: object) -> dict[str, str]:
    variables: dict[str, str] = {}
    for name, (rank, size) in coordinates(source).items():
        _native.check_dimension_name(name)
        variables |= {f"{name.upper()}_RANK": str(rank), f"{name.upper()}_WORLD_SIZE": str(size)}
    return variables


def current_mesh_variables() -> list[str]:
    """The names of the mesh variables that are set, which a new mesh must remove."""
    names = _from_environment()
    return [f"{name.upper()}_{end}" for name in names for end in ("RANK", "WORLD_SIZE")]


def has_mesh_for(world_size: int) -> bool:
    """Whether the variables describe a job of this size."""
    sizes = {name: size for name, (_, size) in _from_environment().items()}
    if sizes.keys() & _PARTS_OF_DP:
        sizes.pop("dp", None)
    return bool(sizes) and math.prod(sizes.values()) == world_size


def _read(source: Any) -> dict[str, Coordinate]:
    # Frameworks are recognised by their attributes, so that none has to be imported.
    if source is None:
        megatron = sys.modules.get(_MEGATRON)
        if megatron is not None and megatron.model_parallel_is_initialized():
            return _from_megatron(megatron)
        return _from_environment() or _from_text("dp=-1")
    if isinstance(source, str):
        return _from_text(source)
    if hasattr(source, "mesh_dim_names"):
        return _from_device_mesh(source)
    if hasattr(source, "model_parallel_is_initialized"):
        return _from_megatron(source)
    if hasattr(source, "dp_shard_size"):
        return _from_accelerate(source)
    raise TypeError(
        f"parallel ranks come from a DeviceMesh, {_MEGATRON}, a ParallelismConfig or a mesh such "
        f'as "dp=2,tp=2", not from a {type(source).__name__}'
    )


def _from_text(mesh: str) -> dict[str, Coordinate]:
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    else:
        launch = _native.Launch()
        rank, size = launch.rank, launch.world_size
    dimensions = _native.mesh_coordinates(mesh.encode(errors="replace").decode(), rank, size)
    return {name: Coordinate(index, length) for name, index, length in dimensions}


def _from_environment() -> dict[str, Coordinate]:
    found = {}
    for variable, rank in os.environ.items():
        name = variable.removesuffix("_RANK")
        size = os.environ.get(f"{name}_WORLD_SIZE", "")
        if name != variable and rank.isdecimal() and size.isdecimal() and _is_dimension(name):
            found[name.lower()] = Coordinate(int(rank), int(size))
    return found


def _is_dimension(name: str) -> bool:
    """False for names such as LOCAL, whose LOCAL_RANK and LOCAL_WORLD_SIZE are torchrun's."""
    try:
        _native.check_dimension_name(name)
    except ValueError:
        return False
    return True


def _from_device_mesh(mesh: Any) -> dict[str, Coordinate]:
    index = mesh.get_coordinate()
    if not mesh.mesh_dim_names:
        raise ValueError("the DeviceMesh's dimensions have no names. Pass it mesh_dim_names.")
    if index is None:
        raise ValueError("this rank is not in the DeviceMesh.")
    names = enumerate(mesh.mesh_dim_names)
    return {name: Coordinate(index[nth], mesh.size(nth)) for nth, name in names}


def _from_megatron(state: Any) -> dict[str, Coordinate]:
    if not state.model_parallel_is_initialized():
        raise ValueError("Megatron has no parallel state. Call initialize_model_parallel first.")
    return {
        name: Coordinate(*(getattr(state, f"get_{stem}_{end}")() for end in ("rank", "world_size")))
        for name, stem in _MEGATRON_DIMENSIONS.items()
    }


def _from_accelerate(config: Any) -> dict[str, Coordinate]:
    sizes = {name: getattr(config, f"{name}_size", 1) for name in _ACCELERATE_DIMENSIONS}
    # Given no sizes, accelerate replicates the model on every rank.
    if set(sizes.values()) == {1}:
        sizes["dp_replicate"] = -1
    return _from_text(",".join(f"{name}={size}" for name, size in sizes.items()))
