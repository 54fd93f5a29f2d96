"""The C++ shim, which `ucc_rs._loader` compiles and loads under this name."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._C import _distributed_c10d as _c10d

class Backend(_c10d.Backend):
    def describe(self) -> str:
        """The result of `ucc_rs.describe`, as JSON."""

class Options(_c10d.Backend.Options):
    """Settings of one group, passed as `pg_options`. None leaves a setting to the environment."""

    def __init__(self, *, engine: str | None = None, deterministic: bool | None = None) -> None: ...

def create(opts: _c10d._DistributedBackendOptions, options: Options | None) -> Backend: ...
def shared_like(like: Tensor) -> Tensor:
    """A shared tensor with the shape and dtype of `like`."""

def call_foreign(callback: Callable[[Any], Any], future: Any) -> Any:
    """Call a callback of a future that is not ours."""

def finalize() -> None:
    """Finish or fail the calls of every live backend, and stop the callback threads."""
