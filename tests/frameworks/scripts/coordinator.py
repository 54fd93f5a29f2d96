"""The calls that vLLM's and SGLang's `GroupCoordinator` have in common."""

import workload


def exercise(group, rows):
    """Returns the same on every rank. Each passes `rows` of its own."""
    own, is_first = {"rows": rows}, workload.RANK == 0
    results = {
        "sum": group.all_reduce(rows.clone()),
        "gathered": group.all_gather(rows, dim=0),
        "broadcast": group.broadcast_tensor_dict(own if is_first else None),
    }
    if is_first:
        group.send_tensor_dict(own)
    results["sent"] = own if is_first else group.recv_tensor_dict()
    group.barrier()
    return results
