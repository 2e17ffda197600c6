"""The address on which a job's master listens. Its ports ask for no password, so they are not opened on the others."""

from __future__ import annotations

import ipaddress
import socket
from contextlib import suppress

_BACKLOG = 4096


def own_address(master: str, *, one_machine: bool) -> str | None:
    """The one address of this machine that the job's other processes reach as `master`, or None if that is unknown.

    It is unknown behind NAT, where the name has several addresses here, and where /etc/hosts gives it a loopback
    address, as Debian's does. Other machines then know the name by another address.
    """
    try:
        found = {str(info[4][0]) for info in socket.getaddrinfo(master, 0, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        return None
    own = {address for address in found if _is_here(address)}
    own = {address for address in own if ":" not in address} or own  # IPv4 comes first
    if len(own) != 1:
        return None
    (address,) = own
    means_loopback = one_machine or master in (address, "localhost")
    return address if means_loopback or not ipaddress.ip_address(address).is_loopback else None


def listen(address: str | None, port: int) -> socket.socket:
    """With None, it listens on every address."""
    if address is None and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True)
    return socket.create_server((address or "", port), family=_family(address or ""), backlog=_BACKLOG)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _is_here(address: str) -> bool:
    with suppress(OSError), socket.socket(_family(address)) as probe:
        probe.bind((address, 0))
        return True
    return False
