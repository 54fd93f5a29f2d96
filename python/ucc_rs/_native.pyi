"""The Rust library."""

__version__: str

def cache_dir() -> str | None:
    """UCC_RS_CACHE_DIR, if set. Raises ValueError if any UCC_RS_* variable has a bad value."""

def vector_instructions() -> str:
    """The instruction set that reductions use on this machine."""
