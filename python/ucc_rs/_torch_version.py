"""Which versions of PyTorch are too old."""

_OLDEST = (2, 11)
REQUIREMENT = "it needs PyTorch {}.{} or newer.".format(*_OLDEST)


def is_too_old(version: str) -> bool:
    return tuple(int(part) for part in version.split(".")[:2]) < _OLDEST
