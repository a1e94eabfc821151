"""Who may ask what: the Host and Origin checks, and bearer tokens."""

import ipaddress
from functools import lru_cache
from hashlib import sha256
from hmac import compare_digest
from urllib.parse import urlsplit

from pydantic import SecretStr
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from service.problems import problem
from service.settings import Settings

PROBES = ("/healthz", "/readyz")
READING = ("GET", "HEAD")


def _digest(token: SecretStr | None) -> bytes:
    """Digests are of one length, so comparing them tells nothing of a token's."""
    return sha256(token.get_secret_value().encode()).digest() if token else b""


def _host_name(url: bytes) -> str:
    try:
        return urlsplit(url.decode("latin-1")).hostname or ""
    except ValueError:
        return ""


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._named_hosts = {host.lower() for host in settings.allowed_hosts}
        self._own_hosts = {"localhost", settings.host.lower()} - {""}
        self._api_token, self._read_token = _digest(settings.api_token), _digest(settings.read_token)
        self._knows_host = lru_cache(maxsize=64)(self._check_host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        path, reads = scope["path"], scope["method"] in READING
        if reads and path in PROBES:
            return None
        headers = dict(scope["headers"])
        host, origin = headers.get(b"host", b""), headers.get(b"origin")
        if not self._knows_host(host):
            name = host.decode("latin-1")[:80]
            return problem(403, f"This service does not answer to the host {name!r}. Add it to BPTT_ALLOWED_HOSTS.")
        if origin is not None and origin.partition(b"://")[2].lower() != host.lower():
            return problem(
                403, "Pages from another origin may not use this service. A proxy must pass Host on as it is."
            )
        if not self._api_token or (reads and (path in ("/", "/docs") or path.startswith("/static/"))):
            return None

        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = sha256(token.strip() if scheme.lower() == b"bearer" else b"").digest()
        may_write, may_read = compare_digest(offered, self._api_token), compare_digest(offered, self._read_token)
        if may_write or (may_read and reads):
            return None
        if may_read:
            return problem(403, "This token can only read. Use BPTT_API_TOKEN's to make changes.")
        detail = "The token is missing or wrong. Send the header 'Authorization: Bearer <BPTT_API_TOKEN>'."
        return problem(401, detail, {"www-authenticate": "Bearer"})

    def _check_host(self, host: bytes) -> bool:
        """A foreign page can reach loopback by pointing its own name there. An address is no such name."""
        name = _host_name(b"//" + host)
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._own_hosts or name in self._named_hosts or "*" in self._named_hosts
        return True
