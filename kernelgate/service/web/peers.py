"""Which user of this machine is at the other end of a loopback connection, from Linux's table of TCP sockets."""

import contextlib
import ipaddress
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

PROC = Path("/proc")
_READS = 3  # the table is given in pieces, and can skip a socket while others open and close
_EVERY_ID = ["0", "0", "4294967295"]  # the map of user ids outside any user namespace

Endpoint = Sequence[Any]  # an address and a port


def user_id(client: Endpoint, server: Endpoint) -> int | None:
    """The owner of the client's socket. None if it can't be told, as on a system with no /proc."""
    with contextlib.suppress(OSError, ValueError):
        for _ in range(_READS):
            if (owner := next(_owners(client, server), None)) is not None:
                return None if _is_unmapped(owner) else owner
    return None


def _owners(client: Endpoint, server: Endpoint) -> Iterator[int]:
    # An IPv6 socket can reach an IPv4 address, and is then listed as ::ffff:127.0.0.1.
    tables = {"tcp6": ""} if ":" in client[0] else {"tcp": "", "tcp6": "::ffff:"}
    for name, prefix in tables.items():
        ends = " ".join(_as_listed(prefix + address, port) for address, port in (client, server))
        with (PROC / "net" / name).open() as table:  # Linux takes milliseconds to go through all of it
            for owner, _, inode in (line.split()[7:10] for line in table if f": {ends} " in line):
                if inode != "0":  # a socket that its owner has closed may be listed as root's
                    yield int(owner)


def _as_listed(address: str, port: int) -> str:
    words = struct.iter_unpack("=I", ipaddress.ip_address(address).packed)
    return "".join(f"{word:08X}" for (word,) in words) + f":{port:04X}"


def _is_unmapped(owner: int) -> bool:
    """In a container with user ids of its own, everyone outside it is shown under one id, `nobody`'s by default."""
    shown_as = int((PROC / "sys/kernel/overflowuid").read_text())
    return owner == shown_as and (PROC / "self/uid_map").read_text().split() != _EVERY_ID
