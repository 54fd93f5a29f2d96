"""Links that are long, narrow or lossy. Run as a program, this is the switch of a long link.

Not every kernel has netem, so a process delays the frames. It has a tap device for each host.
"""

import fcntl
import os
import selectors
import struct
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass

# With frames this large, the switch takes little CPU time.
TAP_MTU = 65000
_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x2, 0x1000


@dataclass(frozen=True)
class Link:
    """What lies between any two hosts. The delay is one way."""

    delay_ms: float = 0
    megabits: int = 0
    loss_percent: int = 0

    def __str__(self):
        parts = (
            self.delay_ms and f"{self.delay_ms:g} ms of delay",
            self.megabits and f"{self.megabits} Mbit/s",
            self.loss_percent and f"{self.loss_percent}% loss",
        )
        return ", ".join(filter(None, parts)) or "a plain link"

    def shape(self, host, interface):
        """Applies the limit and the loss to what a host sends and receives."""
        if self.megabits:
            host.shell(
                f"tc qdisc add dev {interface} root tbf rate {self.megabits}mbit"
                " burst 128k latency 20ms"
            )
        if self.loss_percent:
            # Otherwise dozens of packets would travel, and be lost, as one.
            host.shell(f"ip link set {interface} gso_max_segs 1")
            host.nft(
                "add table inet loss\n"
                "add chain inet loss in { type filter hook input priority 0; }\n"
                f'add rule inet loss in iifname "{interface}"'
                f" numgen random mod 100 < {self.loss_percent} drop"
            )

    def start_switch(self, switch, ports):
        """Makes a tap device of each name on `switch`. The process ends when its input closes."""
        process = subprocess.Popen(
            switch.command(sys.executable, "-I", __file__, str(self.delay_ms), *ports),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not process.stdout.readline():
            raise OSError(f"the switch ended with status {process.wait()}")
        return process


def _open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI))
    return tap


def _switch(delay, taps):
    # Unlike epoll, select can wait for less than a millisecond.
    selector = selectors.SelectSelector()
    for descriptor in (0, *taps):
        selector.register(descriptor, selectors.EVENT_READ)
    by_address, queue = {}, deque()
    while True:
        for key, _ in selector.select(queue[0][0] - time.monotonic() if queue else None):
            if key.fd == 0:
                return
            frame = os.read(key.fd, 1 << 16)
            by_address[frame[6:12]] = [key.fd]
            queue.append((time.monotonic() + delay, key.fd, frame))
        while queue and queue[0][0] <= time.monotonic():
            _, source, frame = queue.popleft()
            for tap in by_address.get(frame[:6], taps):
                if tap != source:
                    _write(tap, frame)


def _write(tap, frame):
    try:
        os.write(tap, frame)
    except OSError:
        # That host's interface is not up yet.
        return


if __name__ == "__main__":
    opened = [_open_tap(name) for name in sys.argv[2:]]
    print("ready", flush=True)
    _switch(float(sys.argv[1]) / 1000, opened)
