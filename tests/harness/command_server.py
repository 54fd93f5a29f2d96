"""Runs the ucc-rs command in forks of one process, which saves importing PyTorch each time."""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import traceback
from dataclasses import dataclass
from pathlib import Path

from harness.paths import TESTS


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    def rows(self):
        """The numbers of each COMMS-RES row, in a list for each label."""
        found = {}
        for label, *cells in (line.split() for line in self.stdout.splitlines() if line):
            if label.startswith("COMMS-RES-") and cells[0].isdecimal():
                found.setdefault(label.removeprefix("COMMS-RES-"), []).append([*map(float, cells)])
        return found

    def error(self):
        [line] = self.stderr.splitlines()
        assert self.status != 0
        return line


class Command:
    def __init__(self):
        self._server = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env={**os.environ, "PYTHONPATH": str(TESTS)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __call__(self, words, *, patch="", status=0):
        """`patch` is code that runs first, which the ranks inherit. A `status` of None is any."""
        [result] = self.together(words, [{}], patch=patch)
        assert status in (None, result.status), result.stdout + result.stderr
        return result

    def together(self, words, environments, *, patch=""):
        """Runs it once for each set of variables, all at the same time."""
        with tempfile.TemporaryDirectory() as folder:
            request = [words.split(), textwrap.dedent(patch), environments, folder, str(Path.cwd())]
            print(json.dumps(request), file=self._server.stdin, flush=True)
            statuses = json.loads(self._server.stdout.readline())
            return [
                Result(status, *(Path(folder, f"{index}.{fd}").read_text() for fd in (1, 2)))
                for index, status in enumerate(statuses)
            ]

    def stop(self):
        os.killpg(self._server.pid, signal.SIGKILL)
        self._server.communicate()


def _serve():
    import torch
    import torch.distributed as dist

    import ucc_rs
    from ucc_rs._cli import main

    gc.freeze()
    for line in sys.stdin:
        words, patch, environments, folder, cwd = json.loads(line)
        children = []
        for index, variables in enumerate(environments):
            if child := os.fork():
                children.append(child)
                continue
            status = 99
            try:
                for fd in (1, 2):
                    os.dup2(os.open(f"{folder}/{index}.{fd}", os.O_WRONLY | os.O_CREAT), fd)
                os.chdir(cwd)
                os.environ.update(variables)
                exec(patch, {"sys": sys, "torch": torch, "dist": dist, "ucc_rs": ucc_rs})
                status = main(words)
            except SystemExit as exit_:
                status = exit_.code
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(status)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        print(json.dumps(statuses), flush=True)


if __name__ == "__main__":
    _serve()
