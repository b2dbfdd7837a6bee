"""The guard is given made-up audit events, so these tests open no socket."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "event",
    [
        ("socket.connect", None, ("192.0.2.1", 443)),
        ("socket.sendto", None, ("2001:db8::1", 53, 0, 0)),
        ("socket.getaddrinfo", b"example.invalid", 443, 0, 0, 0),
    ],
)
def test_another_host_is_refused_and_recorded(event, refused_connections):
    with pytest.raises(PermissionError):
        sys.audit(*event)
    assert refused_connections.read().startswith(event[0])


@pytest.mark.parametrize("address", [("127.0.0.9", 80), ("::1", 80), ("localhost", 80), "a.sock"])
def test_loopback_is_allowed(address, refused_connections):
    sys.audit("socket.connect", None, address)
    assert refused_connections.read() == ""


def test_a_child_process_is_guarded_too(refused_connections):
    code = "import sys; sys.audit('socket.gethostbyname', 'example.invalid')"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 1
    assert refused_connections.read() == "socket.gethostbyname example.invalid\n"
