"""Times Megatron's interleaved schedule on the fake device, against transfers that take no time."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

from harness import device
from harness.hosts import why_no_hosts
from harness.job import Job
from race.cases import KIB
from race.report import format_size, format_table
from ucc_rs._cli.counts import at_least

from .schedule import Shape
from .steps import Timings, time_steps

TARGET = 1.10
# The readings of "a stage's compute", each for one microbatch. A transfer takes a quarter of it.
COMPUTE_MS: dict[str, Callable[[Shape], int]] = {
    "chunk-forward": lambda shape: shape.forward_ms,
    "stage-forward": lambda shape: shape.chunks * shape.forward_ms,
    "chunk-both": lambda shape: shape.forward_ms + shape.backward_ms,
    "stage-both": lambda shape: shape.chunks * (shape.forward_ms + shape.backward_ms),
}
# Each route's name in `describe`, and the name of its placement in the harness.
ROUTES = {"cuda_ipc": "cuda_ipc", "staged": "hosts-staged", "direct": "hosts-direct"}


def measure(route: str, shape: Shape, transfers_ms: list[float], steps: int) -> list[float]:
    """The median step for each transfer time."""
    # UCX's CUDA module cannot run on the stand-in, so UCX takes only another vendor's memory.
    gpu = "fake" if route == "direct" else "fake-nvidia"
    placement = device.on_route(ROUTES[route], gpu, shape.stages)
    placement = placement.with_environment({"FAKE_DEVICE_COUNT": str(shape.stages)})
    shape = replace(shape, has_host_per_stage=not placement.is_one_host)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(placement, "ucc_rs", lambda: Path(folder), join=False)
        seconds = 120 + 10 * steps * sum(map(shape.floor_ms, transfers_ms)) / 1000
        try:
            ranks: list[Timings] = job.run(
                lambda rank, size: time_steps(shape, transfers_ms, steps), seconds=seconds
            )
        finally:
            job.stop()
    if any(set(rank.route_bytes) != {route} for rank in ranks):
        sys.exit(f"wanted the route {route}, and got {[rank.route_bytes for rank in ranks]}")
    return [median(times) for times in ranks[0].step_ms]


def rows(route: str, shape: Shape, readings: list[str], steps: int) -> list[list[str]]:
    transfers_ms = [COMPUTE_MS[reading](shape) / 4 for reading in readings]
    baseline, *times = measure(route, shape, [0, *transfers_ms], steps)

    def row(reading: str, transfer: float, step: float, verdict: str) -> list[str]:
        floor = shape.floor_ms(transfer) / shape.ideal_ms
        ratios = (f"{each:.3f}" for each in (step / baseline, step / shape.ideal_ms, floor))
        where = f"{route}, {'one host' if route == 'cuda_ipc' else 'namespaces'}"
        return [where, reading, f"{transfer:g}", f"{step:,.0f}", *ratios, verdict]

    found = [row("baseline", 0, baseline, "")]
    for reading, transfer, step in zip(readings, transfers_ms, times, strict=True):
        if step < shape.floor_ms(transfer):
            sys.exit(f"a step on {route} beat the floor, so its transfers took too little time")
        found.append(row(reading, transfer, step, "met" if step <= TARGET * baseline else "missed"))
    return found


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("pipeline", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    add(
        "--compute",
        nargs="+",
        choices=COMPUTE_MS,
        default=["chunk-forward", "stage-forward"],
        help="what a transfer takes a quarter of: the forward pass or both passes of a microbatch, "
        "through one model chunk or all of a stage's (default: chunk-forward stage-forward)",
    )
    for name, least, default, meaning in [
        ("--stages", 2, 2, "ranks"),
        ("--chunks", 2, 2, "model chunks on each stage"),
        ("--microbatches", 2, 8, "a multiple of the stages"),
        ("--forward-ms", 1, 100, "a chunk's forward pass; backward takes twice that"),
        ("--activation-kib", 1, 4096, "the size of a transfer"),
        ("--steps", 1, 3, "how many steps each median is taken from"),
    ]:
        add(name, type=at_least(least), default=default, help=f"{meaning} (default: {default})")
    flags = parser.parse_args()
    if flags.microbatches % flags.stages:
        parser.error("--microbatches must be a multiple of --stages")
    return flags


def main() -> None:
    flags = read_flags()
    if flags.routes != ["cuda_ipc"] and (reason := why_no_hosts()):
        sys.exit(f"cannot make hosts: {reason}. `--routes cuda_ipc` needs none.")
    size = flags.activation_kib * KIB
    shape = Shape(flags.stages, flags.chunks, flags.microbatches, flags.forward_ms, size)
    print(
        f"Simulated, on the fake device: {shape.stages} stages of {shape.chunks} chunks, "
        f"{shape.microbatches} microbatches, activations of {format_size(size)}.\n"
        f"A chunk takes {shape.forward_ms} ms forward and {shape.backward_ms} ms backward, so on "
        f"paper a step takes {shape.ideal_ms:,} ms.\n"
        "Each link takes a transfer's time for one activation. cuda_ipc has one between the "
        "devices, direct has the network, and staged also has one from each device to its host.\n"
        "The floor is the ratio on paper if one transfer delayed only the pass that reads it. "
        f"Steps are medians of {flags.steps}.\n",
        flush=True,
    )
    head = ["Route", "A quarter of", "Transfer, ms", "Step, ms", "÷ baseline", "÷ paper", "Floor"]
    print(format_table([*head, f"Target {TARGET:.2f}"], []), flush=True)
    for route in flags.routes:
        for row in rows(route, shape, flags.compute, flags.steps):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
