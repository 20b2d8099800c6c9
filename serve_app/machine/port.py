"""Whether a server could listen."""

import socket


def port_fault(host: str, port: int) -> str | None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        remedy = f"Choose another with `--host` or `--port`, or see what holds it with `ss -ltnp sport = :{port}`"
        return f"cannot listen on {host}:{port}: {error.strerror or error}. {remedy}"
    return None
