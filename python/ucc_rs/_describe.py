"""What the backend is doing for a process group."""

from typing import TYPE_CHECKING, Any

from ._group_backends import our_backend

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Backend
    from torch.distributed import ProcessGroup


def describe(group: "ProcessGroup | Backend | None" = None) -> dict[str, Any]:
    """Report how this rank reaches its peers in `group`, by default the world group.

    `group` may also be a backend, as `ucc_rs.Backend` and ``ProcessGroupGloo`` make them.

    The result holds the vector instructions in use, the route to each peer with the reason for
    it, and the calls and bytes that each route has carried. Once the group has had a tensor on an
    accelerator, ``"devices"`` holds the same for those. ``"waiting"`` has the time spent waiting
    for peers, how often each rank came last, and the stragglers. No other rank takes part.

    Raises:
        ValueError: if this rank is not in the group, or the group does not use ucc_rs.
    """
    import json

    description: dict[str, Any] = json.loads(our_backend(group, "ucc_rs.describe").describe())
    return description
