"""A real Slurm, whose nodes are the hosts of a `Network`. It keeps all its files in one folder."""

import os
import shutil
import subprocess
import time

from harness.commands import environment, run

PACKAGES = "munge slurmctld slurmd slurm-client"
PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "sbatch")
_SECONDS_TO_START = 60

# Each node claims more CPUs than it has, so that a job may ask for a cluster's worth of tasks.
_SETTINGS = """\
ClusterName=test
SlurmctldHost={head}
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={nodes} CPUs=64 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def missing_programs():
    return [name for name in PROGRAMS if not shutil.which(name)]


class Slurm:
    """Its controller and its users are on the first host."""

    def __init__(self, hosts, folder):
        self._hosts, self._folder, self._daemons = hosts, folder, []
        self._variables = {"SLURM_CONF": folder / "slurm.conf"}
        names = [host.name for host in hosts]
        settings = _SETTINGS.format(folder=folder, head=names[0], nodes=",".join(names))
        (folder / "slurm.conf").write_text(settings)
        # Slurm takes any character device for a GPU, and sets the variables of a real one.
        for index in range(8):
            os.mknod(folder / f"gpu{index}", 0o20600, os.stat("/dev/null").st_rdev)  # noqa: PTH116
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "key").write_bytes(os.urandom(32))
        (folder / "key").chmod(0o600)
        files = [f"--{name}-file={folder / name}" for name in ("key", "pid", "seed")]
        try:
            self._start(hosts[0], "munged", "-F", "--force", f"--socket={folder}/munge", *files)
            self._wait_until((folder / "munge").exists)
            self._start(hosts[0], "slurmctld", "-D")
            self._wait_until(self._states)
            for host in hosts:
                # slurmd wants this mounted, although none of its plugins here uses a cgroup.
                host.shell("mount -t tmpfs tmpfs /sys/fs/cgroup")
                (folder / f"spool-{host.name}").mkdir()
                self._start(host, "slurmd", "-D")
            self._wait_until(lambda: self._states() == ["idle"] * len(hosts))
        except BaseException:
            self._stop_daemons()
            raise

    def run(self, *words, status=0, **variables):
        """Runs a command as a user who is logged in to the cluster."""
        return run(*self._hosts[0].command(*words), status=status, **self._variables, **variables)

    def close(self):
        """Ends the jobs first, as a step's processes would outlive the daemons."""
        try:
            self.run("scancel", "--user=root")
            self._wait_until(lambda: not self.run("squeue", "--noheader").stdout)
        finally:
            self._stop_daemons()

    def _stop_daemons(self):
        for daemon in reversed(self._daemons):
            daemon.kill()
            daemon.wait()

    def _start(self, host, *words):
        command = host.command("setpriv", "--pdeathsig=KILL", *words)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._daemons.append(subprocess.Popen(command, env=environment(**self._variables), **quiet))

    def _states(self):
        return self.run("sh", "-c", "sinfo --noheader --Node --format=%T || true").stdout.split()

    def _wait_until(self, is_ready):
        deadline = time.monotonic() + _SECONDS_TO_START
        while not is_ready():
            has_stopped = any(daemon.poll() is not None for daemon in self._daemons)
            if has_stopped or time.monotonic() > deadline:
                logs = "".join(path.read_text() for path in self._folder.glob("*.log"))
                raise OSError(f"Slurm is stuck:\n{logs}")
            time.sleep(0.1)
