"""The sockets of the commands that answer HTTP."""

import socket

from haloq.api.wire.errors import HaloqError


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """Returns the socket and its URL. Port 0 takes a free one."""
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise HaloqError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener, f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}"
