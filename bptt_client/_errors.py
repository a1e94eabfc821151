"""Failures, grouped by what the caller can do about them."""

import httpx


class BpttError(Exception):
    """A request failed. `status` is the HTTP status, or None if there was no answer."""

    def __init__(self, detail: str, status: int | None = None) -> None:
        super().__init__(detail)
        self.status = status


class DataError(BpttError, ValueError):
    """Events or a spec that the service cannot use as they are."""


class AccessError(BpttError):
    """A missing or wrong token, or one that may only read."""


class NotFoundError(BpttError, LookupError):
    """An unknown model, stream or snapshot."""


class ConflictError(BpttError):
    """A request at odds with what is stored, such as a gap in offsets or another spec."""


class UnavailableError(BpttError):
    """The service stayed out of reach, or full, for as long as the client would wait."""


_KINDS: dict[int, type[BpttError]] = {
    **dict.fromkeys((400, 413, 415, 422), DataError),
    **dict.fromkeys((401, 403), AccessError),
    **dict.fromkeys((429, 502, 503, 504), UnavailableError),
    404: NotFoundError,
    409: ConflictError,
}


def error_from(response: httpx.Response) -> BpttError:
    try:
        detail = str(response.json()["detail"])
    except (ValueError, KeyError, TypeError):
        detail = f"The answer was {response.status_code} {response.reason_phrase}, and not from bptt. Check the URL."
        if response.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
            detail = "A proxy refused the body as too large. Raise its limit: in nginx, client_max_body_size."
    return _KINDS.get(response.status_code, BpttError)(detail, response.status_code)


def error_from_fault(fault: httpx.TransportError, url: str) -> BpttError:
    if "CERTIFICATE_VERIFY_FAILED" in str(fault):
        return BpttError(
            f"The certificate of {url} is not trusted ({fault}). For a private authority, name its certificate in "
            "SSL_CERT_FILE."
        )
    return UnavailableError(
        f"Cannot reach {url} ({str(fault) or type(fault).__name__}). Is `bptt serve` running there?"
    )
