"""Look inside this user's running jobs that have a rank on this host: their groups, their pending
calls, who waits for whom, and who is slow. It ends with a verdict on each job.
"""

import argparse
import json
import signal
import sys
import time

from ... import _native
from ..counts import duration
from ..errors import CommandError
from .text import render

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stacks", action="store_true", help="add the late ranks' Python stacks")
    parser.add_argument(
        "--watch",
        type=duration,
        nargs="?",
        const=2.0,
        metavar="SECONDS",
        help="look again after each pause of SECONDS (2), until Ctrl-C",
    )
    parser.add_argument(
        "--json", action="store_true", help="print everything as JSON, one line for each look"
    )


def run(arguments: argparse.Namespace) -> None:
    # End quietly when the reader, such as `head`, closes the pipe.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    while True:
        try:
            text = _native.host_status(arguments.stacks)
        except ValueError as error:
            raise CommandError(str(error)) from error
        if not arguments.json:
            text = render(json.loads(text))
            if arguments.watch:
                opening = _CLEAR_SCREEN if sys.stdout.isatty() else "\n"
                text = f"{opening}{time.strftime('%H:%M:%S')}\n{text}"
        try:
            print(text, flush=True)
        except OSError as error:
            raise CommandError(f"cannot write the output: {error.strerror}") from error
        if not arguments.watch:
            return
        time.sleep(arguments.watch)
