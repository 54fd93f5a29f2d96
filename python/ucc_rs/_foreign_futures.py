"""Tells the engine when a callback of a future that is not ours runs, as `collect_all`'s do.

One rank runs it inline, and another within the callback that completes its future. It must count
as the same code on both, or the ranks' signatures and votes would differ by their timing.
"""

import functools
from collections.abc import Callable
from typing import Any

Callback = Callable[[Any], Any]


def wrap_callbacks(call_foreign: Callable[[Callback, Any], Any]) -> None:
    from torch._C import Future

    def wrapped(attach: Callable[[Any, Callback], Any]) -> Callable[[Any, Callback], Any]:
        @functools.wraps(attach)
        def attach_foreign(future: Any, callback: Callback) -> Any:
            # PyTorch has the error for anything else.
            if callable(callback):
                callback = functools.partial(call_foreign, callback)
            return attach(future, callback)

        return attach_foreign

    for name in ("then", "add_done_callback"):
        setattr(Future, name, wrapped(getattr(Future, name)))
