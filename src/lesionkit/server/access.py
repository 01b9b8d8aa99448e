"""Access control: the Host, Origin and token checks, and the security headers of every response.

Any website can make a visitor's browser send requests to 127.0.0.1. Such a request has that site as its Origin or,
after DNS rebinding, as its Host.
"""

import hmac
import ipaddress
import re
import socket
from collections.abc import Collection, Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lesionkit.errors import LesionkitError

TOKEN_VARIABLE = "LESIONKIT_TOKEN"
_AUTHORITY_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AccessPolicy:
    """The host names, origins and token that a server on the address `host` accepts. The arguments are `serve`'s."""

    def __init__(self, host: str, token: str, allow_hosts: Sequence[str] = ()) -> None:
        is_local = _is_loopback(host.lower())
        if not token and (allow_hosts or not is_local):
            raise LesionkitError(
                f"With {'--allow-host' if is_local else f'--host {host}'}, other machines can reach the server, so it "
                f"requires a token. Set {TOKEN_VARIABLE} to a long random string, or give one with --token."
            )
        if not re.fullmatch(r"[!-~]*", token):
            raise LesionkitError("The token is sent in an HTTP header. Use printable ASCII characters and no spaces.")
        if invalid := [name for name in allow_hosts if not _parse_hostname(name)]:
            raise LesionkitError(f"--allow-host takes a bare host name, got '{invalid[0]}'. Leave out http:// and /.")
        machine_names = [] if is_local else [host, socket.gethostname(), f"{socket.gethostname()}.local"]
        self.token = token
        self._proxy_names = set(map(_parse_hostname, allow_hosts))  # a proxy may forward its name only in Origin
        self._hostnames = self._proxy_names | set(filter(None, map(_parse_hostname, machine_names)))

    def check_request(self, headers: Headers, is_public: bool) -> JSONResponse | None:
        """Return the error response for a request with `headers`, or None to allow it. `is_public` skips the token."""
        authority = headers.get("host", "").lower()
        if not self._is_own_hostname(_parse_hostname(authority)):
            detail = "The Host header is not a name of this server. To add a name, start it with --allow-host NAME."
            return JSONResponse({"detail": detail}, 403)
        if "origin" in headers:
            origin = headers["origin"].lower().partition("://")[2]
            if origin != authority and _parse_hostname(origin) not in self._proxy_names:
                return JSONResponse({"detail": "The Origin header names another site. Use this server's page."}, 403)
        if self.token and not is_public:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self.token.encode()):
                detail = "The token is missing or invalid. Send the header 'Authorization: Bearer TOKEN'."
                return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        return None

    def _is_own_hostname(self, hostname: str) -> bool:
        # An IP address cannot be rebound, and behind a container's port mapping the server's own is unknown.
        return _is_loopback(hostname) or hostname in self._hostnames or bool(self.token and _parse_address(hostname))


class AccessMiddleware:
    """Applies `policy` to every request before its body is read. `public_paths` require no token."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy, public_paths: Collection[str]) -> None:
        self.app, self.policy, self.public_paths = app, policy, public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        is_public = scope.get("path") in self.public_paths
        rejection = scope["type"] == "http" and self.policy.check_request(Headers(scope=scope), is_public)
        await (rejection or self.app)(scope, receive, send_with_headers)


def _parse_hostname(authority: str) -> str:
    """Return the host of 'name[:port]' or '[address][:port]', or "" if `authority` has neither form."""
    match = _AUTHORITY_PATTERN.fullmatch(authority.lower())
    return (match[1] or match[2]).removesuffix(".") if match else ""


def _parse_address(hostname: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(hostname)
    except ValueError:
        return None


def _is_loopback(hostname: str) -> bool:
    address = _parse_address(hostname)
    return address.is_loopback if address else hostname == "localhost"
