"""Run the HTTP gateway in this process."""

import errno
import socket
import sys

from service.settings import Settings, is_loopback
from workers.startup import loading, log_to_terminal
from workers.supervisor import StartError


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartError(f"Port {port} is taken. Stop what is using it, or choose another --port.") from None
        cause = str(error.strerror).partition(" (")[0]
        raise StartError(f"Cannot listen on {host}, port {port}: {cause}. Check --host and --port.") from None


def open_port(settings: Settings) -> socket.socket:
    if not is_loopback(settings.host) and not settings.api_token:
        raise StartError(f"Other machines could reach {settings.host or 'every address'}: set BPTT_API_TOKEN first.")
    return listen(settings.host, settings.port)


def run(settings: Settings, listener: socket.socket) -> None:
    with loading():
        from service.server import Server

        server = Server(settings)
    server.run(sockets=[listener])


if __name__ == "__main__":
    # The supervisor holds the port, so requests wait through a restart instead of being refused.
    log_to_terminal()
    run(Settings(), socket.socket(fileno=int(sys.argv[1])))
