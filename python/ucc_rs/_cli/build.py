"""Compile the C++ shim for the installed PyTorch, check that it loads, and print its path.

Nothing is compiled if the wheel has that shim, or the cache does (UCC_RS_CACHE_DIR, by default
~/.cache/ucc_rs).
"""

import argparse

from .errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This subcommand has no flags."""


def run(arguments: argparse.Namespace) -> None:
    print(prepare_shim())


def prepare_shim() -> str | None:
    """Build and load the shim, and return its path."""
    from .._loader import load_shim
    from .._loader.errors import ShimError

    try:
        return load_shim().__file__
    except (ShimError, ValueError) as error:
        raise CommandError(str(error)) from error
