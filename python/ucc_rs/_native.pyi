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

class View:
    """A machine, and what one process may use of it. Bad input raises ValueError."""

    def __new__(cls, source: str | None, pid: int | None, cpus: str | None) -> View: ...
    def with_plan(self, ranks: int) -> View: ...
    def suggested_device(self) -> int | None: ...
    def placement(self, rank: int, host: str, boot_id: str, device: int | None) -> str: ...
    def warnings(self) -> list[str]: ...
    def to_json(self) -> str: ...
    def tree(self) -> str: ...
    def summary(self, pid: int) -> str: ...
    def plan_table(self) -> str: ...
    def svg(self) -> str: ...

def bind(inherited: list[int]) -> tuple[int, list[int], int | None, str | None]:
    """Move this process. Returns its local rank, CPUs and GPU, and why the GPU is uncertain."""

def check_placements(placements: list[str]) -> tuple[str, str]:
    """The table of what `View.placement` returned on each rank, and the findings as JSON."""

def local_launch() -> tuple[int | None, int | None]: ...
def launch() -> tuple[int, int, dict[str, str]]:
    """The rank, the world size, and those of torch's variables that only Slurm or MPI gives."""

def mesh_coordinates(mesh: str, rank: int, size: int) -> list[tuple[str, int, int]]:
    """The name, rank and size of each dimension."""

def check_dimension_name(name: str) -> None:
    """Raises ValueError if the name cannot become NAME_RANK."""
