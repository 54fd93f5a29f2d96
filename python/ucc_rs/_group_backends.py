"""Finds which of a group's backends is ours."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Backend
    from torch.distributed import ProcessGroup


def our_backend(group: "ProcessGroup | Backend | None", caller: str) -> Any:
    """The first one, or else an error that begins with `caller`. None stands for the world."""
    import torch.distributed as dist
    from torch._C._distributed_c10d import Backend

    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise ValueError(
                f"{caller}: there is no default process group. "
                'Call init_process_group(backend="ucc_rs") first.'
            )
    # new_group gives this number, in place of a group, to the ranks that it leaves out.
    non_member: object = dist.GroupMember.NON_GROUP_MEMBER
    if group == non_member:
        raise ValueError(f"{caller}: this rank is not a member of the group.")
    backends: list[Any]
    if isinstance(group, dist.ProcessGroup):
        backends = [group._get_backend(device) for device in group._device_types]
    elif isinstance(group, Backend):
        backends = [group]
    else:
        raise TypeError(f"{caller} takes a ProcessGroup, not {type(group).__name__}.")

    # If the shim is not loaded then no group is ours, and there is no need to build it.
    shim = sys.modules.get("ucc_rs._shim")
    # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a checking wrapper around each backend.
    backends = [getattr(backend, "wrapped_pg", backend) for backend in backends]
    if shim is not None and (ours := [b for b in backends if isinstance(b, shim.Backend)]):
        return ours[0]
    others = " and ".join(sorted({backend.name() for backend in backends})) or group.name()
    raise ValueError(
        f'{caller}: the group uses {others}, not ucc_rs. Create it with backend="ucc_rs".'
    )
