"""The address on which a node listens."""

import contextlib
import ipaddress
import os
import socket

import psutil

_VARIABLE = "SSDCACHE_PEER_ADDRESS"
_ANYWHERE = "192.0.2.1"  # reserved for examples, so the default route leads there


def own_address(first_node: str) -> str:
    """Return the user's choice, else NCCL's interface, else the way to the job's first node."""
    interfaces = _interfaces()
    if given := os.environ.get(_VARIABLE, "").strip():
        if given in interfaces:
            return interfaces[given]
        with contextlib.suppress(ValueError):
            if not (address := ipaddress.ip_address(given.strip("[]"))).is_unspecified:
                return str(address)
        raise ValueError(
            f"{_VARIABLE} is {given!r}, which is neither one address nor an interface that has "
            f"one. This node has {', '.join(interfaces)}"
        )
    if name := _named_by_nccl(os.environ.get("NCCL_SOCKET_IFNAME", "").strip(), list(interfaces)):
        return interfaces[name]
    for host in filter(None, (first_node, _ANYWHERE)):
        with contextlib.suppress(OSError, UnicodeError):
            found = _leading_to(host)
            # A node's own name often resolves to the loopback, which says nothing of the others.
            if not ipaddress.ip_address(found).is_loopback or _is_the_loopback(host):
                return found
    for one in interfaces.values():  # many clusters have no default route
        if not ipaddress.ip_address(one).is_loopback:
            return one
    raise OSError("it has no network but the loopback")


def _interfaces() -> dict[str, str]:
    """Return each one's address, of IPv4 if it has one."""
    found: dict[str, str] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for name, addresses in psutil.net_if_addrs().items():
            for one in addresses:
                if one.family == family and "%" not in one.address:
                    found.setdefault(name, one.address)
    return found


def _named_by_nccl(setting: str, names: list[str]) -> str | None:
    """The setting lists prefixes, or whole names after "=". After "^" it lists those to avoid."""
    words, is_exact = setting.lstrip("^=").split(","), "=" in setting[:2]
    matching = [
        name
        for word in filter(None, words)
        for name in names
        if name == word or (name.startswith(word) and not is_exact)
    ]
    return None if setting.startswith("^") else next(iter(matching), None)


def _leading_to(host: str) -> str:
    family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as unsent:  # connecting it only looks up the route
        unsent.connect(target)
        return str(unsent.getsockname()[0])


def _is_the_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")
