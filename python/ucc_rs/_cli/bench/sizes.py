"""Sizes in bytes, to and from the way that people write them."""

import argparse
import re
from fractions import Fraction

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def parse_size(text: str) -> int:
    """As in PARAM and nccl-tests, every unit is a power of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.strip().lower())
    size = int(Fraction(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if size < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 64k, 1M or 1MiB")
    return size


def format_size(size: int) -> str:
    """The size exactly, in the largest unit that divides it."""
    for prefix in "gmk":
        if size and size % _UNITS[prefix] == 0:
            return f"{size // _UNITS[prefix]} {prefix.upper()}iB"
    return f"{size} B"
