"""Where to find a server that is starting."""

from deployments import ray_internals


def addresses(url: str) -> dict[str, str]:
    found = {"API": f"{url}/v1", "Playground": f"{url}/playground"}
    if dashboard := ray_internals.dashboard_url():
        token = " (`ray get-auth-token` prints its token)" if ray_internals.needs_a_token() else ""
        found["Ray's dashboard"] = dashboard + token
    return found


def reachable(url: str) -> str:
    """A server that listens on every address is not opened at that address."""
    return url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
