"""Hosts for tests: namespaces joined by veth pairs and a bridge, with no route out.

The namespaces have no names. Each set is held by a process that ends when its pipe from this one
closes, so they cannot collide with those of another run, and nothing is left after a kill.
"""

import ctypes
import functools
import os
import shutil
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

from harness.links import TAP_MTU, Link

INTERFACE = "eth0"

_CLONE_FS = 0x200
_KINDS = ("net", "uts", "ipc", "mnt")
_OPTIONS = ("--net", "--uts", "--ipc", "--mount")
# Debian keeps ip and nft outside an ordinary user's PATH.
_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def host_name(index):
    return f"node{index}"


def host_address(index, subnet=0):
    return f"10.77.{subnet}.{index + 1}"


@dataclass(frozen=True)
class Host:
    """One host. It can be sent to a rank, which may then act on any host of its job."""

    name: str
    address: str
    holder: int

    def command(self, *words):
        """The command line that runs these words on this host, in the current folder."""
        return ["nsenter", f"--target={self.holder}", *_OPTIONS, f"--wd={Path.cwd()}", *words]

    def shell(self, script):
        return self._run("sh", "-ec", script)

    def nft(self, ruleset):
        """Runs nft commands, one a line, and returns what they print."""
        return self._run("nft", "-f", "-", text=ruleset + "\n")

    def cut_off(self):
        """Drops every packet from and to other hosts, without a reset or an ICMP answer."""
        self.nft(
            "add table inet cut\n"
            "add chain inet cut in { type filter hook input priority 0; }\n"
            "add chain inet cut out { type filter hook postrouting priority 0; }\n"
            'add rule inet cut in iifname != "lo" drop\n'
            'add rule inet cut out oifname != "lo" drop'
        )

    def reconnect(self):
        self.nft("delete table inet cut")

    def resolve(self, addresses):
        """Replaces this host's own table of names."""
        lines = ["127.0.0.1 localhost", *(f"{at} {name}" for name, at in addresses.items())]
        self._run("tee", "/dev/shm/hosts", text="\n".join(lines) + "\n")

    def bytes_sent(self):
        """The kernel's count of what has left this host, headers included."""
        for line in Path(f"/proc/{self.holder}/net/dev").read_text().splitlines():
            name, _, counters = line.partition(":")
            if name.strip() == INTERFACE:
                return int(counters.split()[8])
        raise LookupError(f"{self.name} has no {INTERFACE}")

    def enter(self):
        """Moves the calling thread here. It must not have opened a socket of its own yet."""
        libc, folder = ctypes.CDLL(None, use_errno=True), Path.cwd()
        libc.unshare(_CLONE_FS)
        for kind in _KINDS:
            with Path(f"/proc/{self.holder}/ns/{kind}").open() as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {self.name} ({kind})")
        os.chdir(folder)
        os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE

    def _run(self, *words, text=""):
        done = subprocess.run(
            self.command(*words),
            input=text,
            capture_output=True,
            text=True,
            env={**os.environ, "PATH": _PATH},
        )
        if done.returncode:
            raise OSError(f"{words} failed on {self.name}: {done.stderr.strip()}")
        return done.stdout


class Network:
    """Hosts on one switch. With `one_kernel` they look like containers of one machine."""

    def __init__(self, count, *, one_kernel=False, link=None):
        self._holders, link = [], link or Link()
        try:
            self.switch = self._new_host("switch", "")
            self.switch.shell("ip link add bridge0 type bridge; ip link set bridge0 up")
            self.hosts = [self._new_host(host_name(i), host_address(i)) for i in range(count)]
            if link.delay_ms:
                ports = [host.name for host in self.hosts]
                self._holders.append(link.start_switch(self.switch, ports))
            for host in self.hosts:
                self._configure(host, one_kernel)
                if link.delay_ms:
                    self._plug_tap(host)
                else:
                    self.plug(host, INTERFACE, host.address)
                link.shape(host, INTERFACE)
        except BaseException:
            self.close()
            raise

    def plug(self, host, interface, address, *, connected=True):
        """Gives a host another interface. If not connected, it is up but leads nowhere."""
        port = f"{host.name}-{interface}"
        self.switch.shell(
            f"ip link add {port} type veth peer name {interface} netns {host.holder}\n"
            f"ip link set {port} {'master bridge0' if connected else ''} up"
        )
        host.shell(f"ip address add {address}/24 dev {interface}; ip link set {interface} up")

    def _plug_tap(self, host):
        self.switch.shell(f"ip link set {host.name} netns {host.holder} name {INTERFACE}")
        host.shell(
            f"ip address add {host.address}/24 dev {INTERFACE}\n"
            f"ip link set {INTERFACE} mtu {TAP_MTU} txqueuelen 10000 up"
        )

    def close(self):
        for holder in reversed(self._holders):
            holder.kill()
            holder.communicate()
        self._holders = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _new_host(self, name, address):
        script = f"echo {name} > /proc/sys/kernel/hostname; echo ready; exec cat"
        holder = subprocess.Popen(
            ["unshare", *_OPTIONS, "sh", "-ec", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._holders.append(holder)
        if (answer := holder.stdout.readline().strip()) != "ready":
            raise OSError(answer)
        return Host(name, address, holder.pid)

    def _configure(self, host, one_kernel):
        # UCX lists interfaces in sysfs, and uses shared memory between equal boot ids.
        boot_id = "/proc/sys/kernel/random/boot_id"
        reboot = f"echo {uuid.uuid4()} > /dev/shm/boot_id; mount --bind /dev/shm/boot_id {boot_id}"
        host.shell(
            "ip link set lo up\n"
            "mount -t sysfs sysfs /sys\n"
            "mount -t tmpfs tmpfs /dev/shm\n"
            "touch /dev/shm/hosts; mount --bind /dev/shm/hosts /etc/hosts\n"
            + ("" if one_kernel else reboot)
        )
        host.resolve({each.name: each.address for each in self.hosts})


@functools.cache
def why_no_hosts():
    """What keeps this user from making hosts, or None."""
    tools = {"ip": "iproute2", "nft": "nftables", "unshare": "util-linux", "nsenter": "util-linux"}
    for tool, package in tools.items():
        if not shutil.which(tool, path=_PATH):
            return f"{tool} is missing (install {package})"
    try:
        Network(1).close()
    except OSError as error:
        return f"namespaces cannot be made, which takes root ({error})"
    return None
