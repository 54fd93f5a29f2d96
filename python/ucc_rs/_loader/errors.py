"""The loader's exception."""


class ShimError(RuntimeError):
    """The shim cannot be built or loaded. The message gives the cause and what to do."""
