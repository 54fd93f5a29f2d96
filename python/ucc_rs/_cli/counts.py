"""Counts and seconds: the argparse types of flags that take them, and a count as text."""

import argparse
import math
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


def duration(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 86400")
    return seconds


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
