"""What the backend is doing for a process group."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Backend
    from torch.distributed import ProcessGroup


def describe(group: "ProcessGroup | Backend | None" = None) -> dict[str, Any]:
    """Report how this rank reaches its peers in `group`, by default the world group.

    `group` may also be a backend, as `ucc_rs.Backend` and ``ProcessGroupGloo`` make them.

    The result holds the vector instructions in use, the route to each peer with the reason for
    it, and the calls and bytes that each route has carried. Once the group has had a tensor on an
    accelerator, ``"devices"`` holds the same for those. No other rank takes part.

    Raises:
        ValueError: if this rank is not in the group, or the group does not use ucc_rs.
    """
    import json

    import torch.distributed as dist
    from torch._C._distributed_c10d import Backend

    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise ValueError(
                "ucc_rs.describe: there is no default process group. "
                'Call init_process_group(backend="ucc_rs") first.'
            )
    # new_group gives this number, in place of a group, to the ranks that it leaves out.
    non_member: object = dist.GroupMember.NON_GROUP_MEMBER
    if group == non_member:
        raise ValueError("ucc_rs.describe: this rank is not a member of the group.")
    backends: list[Any]
    if isinstance(group, dist.ProcessGroup):
        backends = [group._get_backend(device) for device in group._device_types]
    elif isinstance(group, Backend):
        backends = [group]
    else:
        raise TypeError(f"ucc_rs.describe takes a ProcessGroup, not {type(group).__name__}.")

    # If the shim is not loaded then no group is ours, and there is no need to build it.
    shim = sys.modules.get("ucc_rs._shim")
    others = set()
    for backend in backends:
        # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a checking wrapper around each backend.
        backend = getattr(backend, "wrapped_pg", backend)
        if shim is not None and isinstance(backend, shim.Backend):
            description: dict[str, Any] = json.loads(backend.describe())
            return description
        others.add(backend.name())
    raise ValueError(
        f"ucc_rs.describe: the group uses {' and '.join(sorted(others)) or group.name()}, "
        'not ucc_rs. Create it with backend="ucc_rs".'
    )
