"""The stacks that a late rank prints. A thread of the shim reads them."""

import sys
import threading
import traceback
from types import FrameType

_MOST_FRAMES = 48


def read_stacks() -> str:
    """Every Python thread's stack, the main thread's first.

    No source file is opened: a hung file system may be the very thing that the rank waits for.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    return "\n".join(
        _format(names.get(ident, str(ident)), frames[ident])
        for ident in sorted(frames, key=lambda ident: ident != main)
    )


def _format(thread: str, innermost: FrameType) -> str:
    lines = [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_stack(innermost)
    ]
    if len(lines) > _MOST_FRAMES:
        half = _MOST_FRAMES // 2
        lines[half:-half] = [f"  ({len(lines) - _MOST_FRAMES} more frames)"]
    text = "\n".join([f"Thread {thread!r} (most recent call last):", *reversed(lines)])
    # A file's name need not be valid Unicode.
    return text.encode(errors="backslashreplace").decode()
