"""Keeps the callbacks of a user's own Future from counting as the callback that completes it.

Where that future is complete already they run inline, as part of the program. So they must count
as the program on every rank, or the ranks' signatures would differ by their timing.
"""

import functools
from collections.abc import Callable
from typing import Any


def wrap_setters(call_unseen: Callable[[Callable[[], None]], None]) -> None:
    from torch.futures import Future

    def wrapped(setter: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(setter)
        def complete(*args: Any, **kwargs: Any) -> None:
            call_unseen(functools.partial(setter, *args, **kwargs))

        return complete

    for name in ("set_result", "set_exception"):
        setattr(Future, name, wrapped(getattr(Future, name)))
