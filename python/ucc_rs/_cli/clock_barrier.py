"""The start barrier for ranks that a launcher has started, which may be on several hosts.

A message that said "go" would reach each rank at another time, and that delay is as long as a
small collective. So rank 0 sends each rank a start time just ahead, in that rank's own clock.
"""

import os
import secrets
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch.distributed as dist

from .errors import CommandError
from .launcher import Launcher

_Result = TypeVar("_Result")

_NUMBER = struct.Struct("!q")
# Sent in place of a starting time, this asks a rank to read its clock.
_READ_CLOCK = -1
_CLOCK_READINGS = 6
# Two clocks drift apart by up to some tens of microseconds a second.
_OFFSET_VALID_NS = 100_000_000
_MIN_LEAD_NS = 100_000
_SPIN_NS = 2_000_000
_CONNECT_SECONDS = 60
_PEER_LOST = "another rank has stopped. Its own output says why."


class ClockBarrier:
    """Connections from every rank to rank 0. All ranks make it, once they have a default group."""

    def __init__(self, launcher: Launcher) -> None:
        # The other hosts may be containers that share this machine's cores.
        self._yields = launcher.size > len(os.sched_getaffinity(0))
        self._offsets: list[int] = []
        self._lead_ns = self._offsets_expire = 0
        try:
            self._peers = _accept(launcher) if launcher.rank == 0 else [_connect(launcher)]
        except OSError as error:
            raise CommandError(
                f"rank {launcher.rank} cannot line up with the others at MASTER_ADDR "
                f"({launcher.master_address}), which must be rank 0's host: {error}"
            ) from error
        for peer in self._peers:
            peer.settimeout(None)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def time(self, rank: int, call: Callable[[], _Result]) -> tuple[float, _Result]:
        start_time = self._announce_start_time() if rank == 0 else self._receive_start_time()
        while (start := time.perf_counter_ns()) < start_time:
            if self._yields:
                os.sched_yield()
        result = call()
        end = time.perf_counter_ns()

        # Sleeping leaves the core to whoever is still at work.
        if rank == 0:
            for peer in self._peers:
                _receive(peer)
        for peer in self._peers:
            _send(peer, 0)
        if rank != 0:
            _receive(self._peers[0])
        return (end - start) / 1e9, result

    def _announce_start_time(self) -> int:
        for peer in self._peers:
            self._poll(peer)
        if time.perf_counter_ns() > self._offsets_expire:
            readings = [self._read_clock(peer) for peer in self._peers]
            self._offsets = [offset for _, offset in readings]
            self._lead_ns = _MIN_LEAD_NS + 2 * sum(trip for trip, _ in readings)
            self._offsets_expire = time.perf_counter_ns() + _OFFSET_VALID_NS
        start_time = time.perf_counter_ns() + self._lead_ns
        for peer, offset in zip(self._peers, self._offsets, strict=True):
            _send(peer, start_time + offset)
        return start_time

    def _receive_start_time(self) -> int:
        while True:
            _send(self._peers[0], time.perf_counter_ns())
            if (start_time := self._poll(self._peers[0])) != _READ_CLOCK:
                return start_time

    def _read_clock(self, peer: socket.socket) -> tuple[int, int]:
        """The shortest round trip, and how far ahead it showed the peer's clock to be."""
        readings = []
        for _ in range(_CLOCK_READINGS):
            asked = time.perf_counter_ns()
            _send(peer, _READ_CLOCK)
            theirs, answered = self._poll(peer), time.perf_counter_ns()
            readings.append((answered - asked, theirs - (asked + answered) // 2))
        return min(readings)

    def _poll(self, peer: socket.socket) -> int:
        """Spins first, because waking up could take longer than the lead time."""
        until = time.perf_counter_ns() + _SPIN_NS
        while time.perf_counter_ns() < until:
            try:
                peer.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK)
                break
            except BlockingIOError:
                if self._yields:
                    os.sched_yield()
            except OSError:
                break
        return _receive(peer)


def _accept(launcher: Launcher) -> list[socket.socket]:
    if launcher.hosts == 1:
        server = socket.create_server(("127.0.0.1", 0))
    elif socket.has_dualstack_ipv6():
        server = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        server = socket.create_server(("", 0))
    peers: list[socket.socket] = []
    with server:
        server.settimeout(_CONNECT_SECONDS)
        token = secrets.randbits(63)
        dist.broadcast_object_list([server.getsockname()[1], token], src=0)
        while len(peers) < launcher.size - 1:
            peer, _ = server.accept()
            peer.settimeout(_CONNECT_SECONDS)
            with suppress(CommandError):
                if _receive(peer) == token:
                    peers.append(peer)
    return peers


def _connect(launcher: Launcher) -> socket.socket:
    port_and_token = [0, 0]
    dist.broadcast_object_list(port_and_token, src=0)
    port, token = port_and_token
    address = "127.0.0.1" if launcher.hosts == 1 else launcher.master_address
    peer = socket.create_connection((address, port), _CONNECT_SECONDS)
    _send(peer, token)
    return peer


def _send(peer: socket.socket, number: int) -> None:
    try:
        peer.sendall(_NUMBER.pack(number))
    except OSError as error:
        raise CommandError(_PEER_LOST) from error


def _receive(peer: socket.socket) -> int:
    try:
        return int(_NUMBER.unpack(peer.recv(_NUMBER.size, socket.MSG_WAITALL))[0])
    except (OSError, struct.error) as error:
        raise CommandError(_PEER_LOST) from error
