import socket
from pathlib import Path

from serve_app.tools import local_server
from serve_app.tools.local_server import free_port


def test_the_system_cannot_hand_a_chosen_port_to_another_socket():
    lowest_handed_out = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    assert max(free_port() for _ in range(50)) < lowest_handed_out


def test_no_port_is_chosen_twice():
    assert len({free_port() for _ in range(500)}) == 500


def test_a_port_in_use_is_passed_over(monkeypatch):
    taken = free_port()
    free = free_port()
    monkeypatch.setattr(local_server, "_ports", iter([taken, free]))
    with socket.create_server(("127.0.0.1", taken)):
        assert free_port() == free
