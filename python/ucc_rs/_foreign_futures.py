"""Tells the engine when a callback runs on a future that we did not make, such as `collect_all`'s.

By timing, one rank may run it inline and another inside the callback that completes its future. Its
collectives must have the same origin on both, or the ranks' signatures and votes would differ.
"""

import functools
from collections.abc import Callable
from typing import Any

Callback = Callable[[Any], Any]


def wrap_callbacks(as_foreign: Callable[[Callback], Callback]) -> None:
    from torch._C import Future

    def wrapped(attach: Callable[[Any, Callback], Any]) -> Callable[[Any, Callback], Any]:
        @functools.wraps(attach)
        def attach_foreign(future: Any, callback: Callback) -> Any:
            # PyTorch raises its own error for anything else.
            if callable(callback):
                callback = as_foreign(callback)
            return attach(future, callback)

        return attach_foreign

    for name in ("then", "add_done_callback"):
        setattr(Future, name, wrapped(getattr(Future, name)))
