"""The argparse type of a flag that takes a count."""

import argparse
from collections.abc import Callable

_MAX_COUNT = 2**31 - 1


def at_least(lowest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} up")
        if int(text) > _MAX_COUNT:
            raise argparse.ArgumentTypeError(f"{text} is more than {_MAX_COUNT}")
        return int(text)

    return count
