"""Where to find a server that is starting."""

import ipaddress
from contextlib import suppress
from typing import NamedTuple

from rich.console import Console

from deployments import ray_internals
from serve_app.errors import StartupError


class Address(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host == "localhost"

    def __str__(self) -> str:
        if ":" in self.host:
            return f"[{self.host}]:{self.port}"
        return f"{self.host}:{self.port}"


def choose_address(
    asked: Address, controller: ray_internals.Controller | None, has_keys: bool, console: Console
) -> Address:
    """Where Serve is already running, it keeps its own address and ignores any other."""
    address = _address_of_serve(controller) if controller else asked
    is_open = not has_keys and not address.is_loopback
    if is_open and address.host != asked.host:
        raise StartupError(
            f"Ray Serve already listens at {address} on this cluster, where anyone could use a server with no key. "
            f"Set --api-key, or pass --host {address.host} to allow that"
        )
    if address != asked:
        console.print(
            f"Ray Serve already listens at {address} on this cluster, so Easel does too.", markup=False, soft_wrap=True
        )
    if is_open:
        warning = f"Warning: anyone who can reach {address} can use this server. Set --api-key."
        console.print(warning, style="yellow", markup=False, soft_wrap=True)
    return address


def _address_of_serve(controller: ray_internals.Controller) -> Address:
    address = controller.http_address()
    if not address:
        raise StartupError("Ray Serve runs on this cluster with HTTP turned off. Stop it, or set RAY_ADDRESS=local")
    return Address(*address)


def addresses(url: str) -> dict[str, str]:
    return {"API": f"{url}/v1", "Playground": f"{url}/playground"}


def reachable(url: str) -> str:
    """A server that listens on every address is not opened at that address."""
    return url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
