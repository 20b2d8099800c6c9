"""Where `easel serve` listens. Nothing here opens a port."""

from io import StringIO
from types import SimpleNamespace

import pytest
from rich.console import Console

from deployments.addresses import Address, choose_address
from serve_app.errors import StartupError

OWN = Address("127.0.0.1", 9999)
WIDE = Address("0.0.0.0", 8000)


def choose(asked, running=(), has_keys=False):
    """Returns the address, and what was printed."""
    controller = None if running == () else SimpleNamespace(http_address=lambda: running)
    console = Console(file=StringIO())
    return choose_address(asked, controller, has_keys, console), console.file.getvalue()


def test_it_warns_only_when_it_would_listen_widely_without_a_key():
    assert choose(WIDE) == (WIDE, "Warning: anyone who can reach 0.0.0.0:8000 can use this server. Set --api-key.\n")
    assert choose(WIDE, has_keys=True)[1] == ""
    assert choose(OWN)[1] == ""
    assert choose(Address("::1", 1))[1] == ""


def test_an_address_that_ray_ignores_is_neither_shown_nor_warned_about():
    assert choose(WIDE, OWN) == (
        OWN,
        "Ray Serve already listens at 127.0.0.1:9999 on this cluster, so Easel does too.\n",
    )


def test_it_never_listens_widely_without_a_key_unless_it_was_told_to():
    with pytest.raises(StartupError, match=r"already listens at 0\.0\.0\.0:8000.*--api-key"):
        choose(OWN, WIDE)
    assert choose(OWN, WIDE, has_keys=True)[0] == WIDE
    assert "anyone who can reach 0.0.0.0:8000" in choose(Address("0.0.0.0", 9999), WIDE)[1]


def test_a_serve_without_http_is_refused():
    with pytest.raises(StartupError, match="HTTP turned off"):
        choose(OWN, None)
