"""Stops a Python process from reaching any address but loopback, and records each attempt.

Python imports this at start-up while its folder is on PYTHONPATH, so it covers the processes that a
test starts. It cannot see sockets that are opened in native code, as libpq's, gRPC's and uvloop's.
"""

import ipaddress
import os
import socket
import sys


def host_of(event, args):
    match event, args:
        case "socket.connect" | "socket.sendto" | "socket.sendmsg", (_, (host, *_)):
            return host
        case "socket.getaddrinfo" | "socket.gethostbyname" | "socket.gethostbyaddr", (host, *_):
            return host
    return None  # another event, or a Unix socket, whose address is a path


def is_local(host):
    if host in ("", "localhost", socket.gethostname()):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def refuse_other_hosts(event, args):
    if not event.startswith("socket.") or (host := host_of(event, args)) is None:
        return
    if not is_local(host := os.fsdecode(host)):
        # Recorded, since a library that reports home swallows the error.
        with open(os.environ["LOOPBACK_ONLY_LOG"], "a") as log:
            print(event, host, file=log)
        raise PermissionError(f"tests may reach only loopback, not {host!r}")


sys.addaudithook(refuse_other_hosts)
