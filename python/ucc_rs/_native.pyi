"""The Rust library."""

__version__: str

def cache_dir() -> str | None:
    """UCC_RS_CACHE_DIR, if set. Raises ValueError if any UCC_RS_* variable has a bad value."""

def vector_instructions() -> str:
    """The instruction set that reductions use on this machine."""

def add_fallback_library_folder(folder: str) -> None:
    """Look for UCX here too, if the system has none."""

def network_report() -> str:
    """Load UCX and libucc as a group would, and return what was found, as JSON."""
