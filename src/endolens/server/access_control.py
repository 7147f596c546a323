"""The Host, Origin and token checks, and the security headers of every response."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Iterable
from typing import Self

from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endolens.core.errors import UsageError
from endolens.core.validation import FrozenModel

_CONTENT_SECURITY_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY),
    (b"cache-control", b"no-store"),  # keeps patient images out of the browser's disk cache
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]
_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


class AccessPolicy(FrozenModel):
    """The address to bind, and the token and Host headers to accept."""

    host: str = "127.0.0.1"
    token: str | None = None
    allowed_hosts: frozenset[str] = frozenset()
    """Host names to accept in addition to localhost and IP addresses."""

    @classmethod
    def from_options(cls, host: str, token: str | None = None, allowed_hosts: Iterable[str] = ()) -> Self:
        """Return a policy, with a generated token if `host` or `allowed_hosts` lets other machines connect."""
        if token is not None and not re.fullmatch(r"[\w.~-]{12,}", token, re.ASCII):
            raise UsageError("--token must be 12 or more letters, digits, dots, dashes or underscores.")
        host_names = {name.lower() for name in allowed_hosts}
        if not _is_loopback(host):
            hostname = socket.gethostname().lower()
            host_names |= {host.lower(), hostname, f"{hostname}.local"}
        token = token or (secrets.token_urlsafe(24) if host_names else None)
        return cls(host=host, token=token, allowed_hosts=frozenset(host_names))

    def is_host_allowed(self, host_header: str) -> bool:
        """Return whether to accept `host_header`. Rejecting unknown names prevents DNS rebinding."""
        if not (match := _HOST_PATTERN.fullmatch(host_header.lower())):
            return False
        name = match[1] or match[2]
        return (
            _is_loopback(name)
            or name in self.allowed_hosts
            or (self.token is not None and _parse_ip_address(name) is not None)
        )


class AccessControlMiddleware:
    """Rejects the requests that `access` does not allow, and adds the security headers to all responses."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        return await (self._intercept_request(HTTPConnection(scope)) or self._app)(scope, receive, send_with_headers)

    def _intercept_request(self, request: HTTPConnection) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not self._access.is_host_allowed(host):
            return _make_error_response(
                403, "This host name is not allowed. Use the address that was printed, or --allow-host."
            )
        is_page = request.scope["path"] == "/"  # cross-site navigation to the page is allowed
        is_cross_site = request.headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_page
        if is_cross_site or origin not in (None, f"http://{host}", f"https://{host}"):
            return _make_error_response(403, "Requests from other sites' pages are not allowed.")
        if self._access.token is None:
            return None
        cookie_name = f"endolens-{host.rpartition(':')[2]}"  # browsers share cookies between ports
        if is_page and self._is_valid_token(request.query_params.get("token", "")):
            redirect = RedirectResponse("/", 303)  # removes the token from the address bar
            redirect.set_cookie(cookie_name, self._access.token, httponly=True, samesite="lax")
            return redirect
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if self._is_valid_token(bearer if scheme.lower() == "bearer" else request.cookies.get(cookie_name, "")):
            return None
        advice = "Open the full address that the server printed, or send `Authorization: Bearer TOKEN`."
        return _make_error_response(401, f"This server needs its token. {advice}", {"WWW-Authenticate": "Bearer"})

    def _is_valid_token(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(), str(self._access.token).encode())


def _make_error_response(status_code: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": detail}, status_code, headers)


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    return address.is_loopback if (address := _parse_ip_address(host)) else host == "localhost"
