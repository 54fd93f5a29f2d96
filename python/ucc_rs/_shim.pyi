"""The C++ shim, which `ucc_rs._loader` compiles and loads under this name."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import Tensor, device
from torch._C import _distributed_c10d as _c10d

class Backend(_c10d.Backend):
    """A backend that needs no world group. Making it waits for all ranks, which meet in `store`."""

    def __init__(
        self,
        store: _c10d.Store,
        rank: int,
        size: int,
        timeout: timedelta = ...,
        *,
        options: Options | None = None,
        enable_reconfigure: bool = False,
    ) -> None: ...
    def describe(self) -> str:
        """The result of `ucc_rs.describe`, as JSON."""

class GlooStandIn(Backend):
    """The backend of a group that asked for Gloo."""

class DirectCalls:
    """Each method does a whole blocking call, or nothing and returns False."""

    def __init__(self, backend: Backend, devices: list[device]) -> None: ...
    def all_reduce(self, tensor: object, op: object) -> bool: ...
    def broadcast(self, tensor: object, root: int) -> bool: ...
    def all_gather(self, output: object, input: object) -> bool: ...
    def reduce_scatter(self, output: object, input: object, op: object) -> bool: ...
    def all_to_all(
        self,
        output: object,
        input: object,
        output_splits: list[int] | None,
        input_splits: list[int] | None,
    ) -> bool: ...
    def barrier(self) -> bool: ...
    def send(self, tensor: object, peer: int, tag: int) -> bool: ...
    def recv(self, tensor: object, peer: int, tag: int) -> bool: ...

class Options(_c10d.Backend.Options):
    """Settings of one group, passed as `pg_options`. None leaves a setting to the environment."""

    def __init__(self, *, engine: str | None = None, deterministic: bool | None = None) -> None: ...

def create(
    store: _c10d.Store,
    rank: int,
    size: int,
    timeout: timedelta,
    *,
    options: Options | None,
    name: str,
    description: str,
    global_ranks: list[int],
    is_standalone: bool,
    enable_reconfigure: bool,
    make_gloo: Callable[[_c10d.Store, int, int, timedelta, str], _c10d.Backend] | None,
) -> _c10d.Backend: ...
def shared_like(like: Tensor) -> Tensor:
    """A shared tensor with the shape and dtype of `like`."""

def as_foreign(callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """What to attach in place of `callback` to a future that is not ours."""

def on_hang(read_stacks: Callable[[], str], dump_flight_recorder: Callable[[], None]) -> None:
    """Give the engine what it calls, on a thread of the shim, when a job hangs."""

def finalize() -> None:
    """Finish or fail the calls of every live backend, and stop the callback threads."""
