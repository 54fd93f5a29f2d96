"""The type of a flag that counts something."""

import argparse
from collections.abc import Callable

_LARGEST = 2**31 - 1


def at_least(lowest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} up")
        if int(text) > _LARGEST:
            raise argparse.ArgumentTypeError(f"{text} is more than {_LARGEST}")
        return int(text)

    return count
