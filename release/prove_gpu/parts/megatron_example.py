"""Runs examples/megatron_pipeline.py on two ranks, as torchrun would."""

import io
import re
import runpy
import sys
from contextlib import redirect_stdout

from harness.commands import free_port

from ..facts import gpu_count, need_nccl_variables
from ..part import ROOT, need, quoted, settings, write
from ..ranks import placement_for, run_ranks


def as_rank(rank: int, size: int) -> str:
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / "megatron_pipeline.py"), run_name="__main__")
    return output.getvalue()


def main() -> None:
    need("megatron")
    common: dict[str, str | None] = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        # Compiling Megatron's fused kernels could take all of this part's time.
        "TORCH_COMPILE_DISABLE": "1",
        "OTEL_SDK_DISABLED": "true",
    }
    route, note = "cuda_ipc", ""
    if settings().is_stand_in:
        common.update(CUDA_VISIBLE_DEVICES="", TEST_DEVICE=None)
        route, note = "shm", "The example knows only CUDA and the CPU, so it ran on the CPU."
    variables = [
        {**common, **for_nccl, "RANK": str(rank), "LOCAL_RANK": str(rank % gpu_count())}
        for rank, for_nccl in enumerate(need_nccl_variables())
    ]
    _, output = run_ranks(as_rank, placement_for("cuda_ipc", variables))
    write(note, quoted(output, 20))
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    if not last < first / 2:
        sys.exit("The loss did not fall by half.")
    if not re.search(rf"route {route}: [1-9]", output):
        sys.exit(f"No message took the route {route}.")


if __name__ == "__main__":
    main()
