"""Run the HTTP gateway in this process."""

import errno
import socket
import sys

from service.settings import Settings, is_loopback
from workers.startup import loading, log_to_terminal
from workers.supervisor import StartError

# Longer than clients and load balancers keep idle connections, so that they are the ones to close them.
KEEP_ALIVE_SECONDS = 75
DRAIN_SECONDS = 2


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
        import uvicorn

        from service.app import create_app

        app = create_app(settings)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    uvicorn.Server(config).run(sockets=[listener])


if __name__ == "__main__":
    # The supervisor holds the port, so requests wait through a restart instead of being refused.
    log_to_terminal()
    run(Settings(), socket.socket(fileno=int(sys.argv[1])))
