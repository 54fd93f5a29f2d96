"""Checks ucc_rs on this machine's GPUs within 8 minutes, and writes one report."""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from .part import ROOT, Settings
from .report import Report, Status
from .runner import Part, run_parts

# The rest of the 8 minutes is for ending the last part.
TOTAL_SECONDS = 465
# Each module's title and seconds. If all the others hang, the tests still get two minutes.
PARTS = {
    # It may have to compile the shim.
    "setup": ("Machine and versions", 100),
    "nccl": ("NCCL between two ranks", 45),
    "timings": ("Timings", 50),
    "beside_nccl": ("A pipeline beside NCCL", 45),
    "direct": ("The direct route over TCP", 35),
    "megatron_example": ("Megatron's example", 70),
    "gpu_tests": ("The GPU tests", TOTAL_SECONDS),
}
# The others need what these install and find out.
ALWAYS = ("setup", "nccl")
RUN_MODULE = (sys.executable, "-m")


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("prove_gpu", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--stand-in", action="store_true", help="run briefly on the fake device, with no GPU")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="run only these")
    add("--no-namespaces", action="store_true", help="make two hosts as a user without root would")
    default = ROOT / "target" / "prove-gpu.md"
    add("--report", type=Path, default=default, help="(default: target/prove-gpu.md)")
    flags = parser.parse_args()
    if flags.report.is_dir():
        parser.error(f"--report must name a file, and {flags.report} is a folder")
    return flags


def main() -> int:
    flags = read_flags()
    # An exception ends the running part, which a signal to our process group would not reach.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="prove-gpu-", ignore_cleanup_errors=True) as scratch:
        settings = Settings(Path(scratch), flags.stand_in, not flags.no_namespaces)
        settings.site.mkdir()
        paths = [ROOT, ROOT / "tests", settings.site, os.environ.get("PYTHONPATH")]
        os.environ.update(
            settings.as_environment(),
            PYTHONPATH=os.pathsep.join(map(str, filter(None, paths))),
            PYTHONUNBUFFERED="1",
            OMP_NUM_THREADS="1",
            GLOO_SOCKET_IFNAME="lo",
            NCCL_SOCKET_IFNAME="lo",
        )
        parts = [
            Part(
                title,
                [*RUN_MODULE, f"{__package__}.parts.{name}"],
                seconds * settings.slowdown,
                is_needed_by_later_parts=name == "setup",
            )
            for name, (title, seconds) in PARTS.items()
            if name in ALWAYS or name in flags.parts
        ]
        report = Report(flags.report, [part.title for part in parts], is_simulated=flags.stand_in)
        statuses = run_parts(parts, TOTAL_SECONDS, report)
    print(f"==> The report is {flags.report}")
    # As in the test suite, a user may lack a dependency, but CI may not.
    allowed = {Status.PASSED} if os.environ.get("CI") else {Status.PASSED, Status.SKIPPED}
    return 0 if set(statuses) <= allowed else 1


if __name__ == "__main__":
    sys.exit(main())
