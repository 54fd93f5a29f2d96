"""Decides whether an error names the rank at fault, and no other."""

import re

_RANK = r"rank (\d+) \(host ([^,]+), pid (\d+)\)"
_BLAME = re.compile(_RANK + " (died|does not answer|exited or destroyed|is late|aborted)")


def check_blame(round_, placement, pids, end):
    """Returns "named", or "chain" for a timeout that stops at a rank which waits on another group.

    Raises AssertionError for any other error.
    """
    error = end.error
    assert end.is_backend_error, f"not a DistBackendError: {error}"
    blamed = {(int(r), host, int(pid), how) for r, host, pid, how in _BLAME.findall(error)}
    how = "does not answer" if round_.fault == "stop" else "died"
    victims = {(rank, placement.host_name(rank), pids[rank], how) for rank in round_.victims}
    assert ("timed out" in error) == (round_.fault == "stop"), f"wrong kind of error: {error}"
    if round_.fault == "stop":
        # A timeout lists every missing rank. One that got its own error a moment ago is late.
        blamed = {each for each in blamed if each[3] != "is late"}
        if not blamed and len(round_.groups) > 1 and "is itself waiting in" in error:
            return "chain"
    assert blamed and blamed <= victims, f"wrong culprit: {error}"
    return "named"
