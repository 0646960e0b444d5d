"""Who may ask: the rules on host names, origins and the token."""

import hmac
import ipaddress
import re
from dataclasses import dataclass, field

from fastapi import HTTPException
from starlette.datastructures import Headers

from edge_uq.errors import UsageError

TOKEN_VARIABLE = "EDGE_UQ_TOKEN"
_MIN_TOKEN = 16
_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::\d+)?")


@dataclass(frozen=True)
class Access:
    address: str = "127.0.0.1"
    """The IP address to listen on."""
    names: tuple[str, ...] = ()
    """Host names that clients may use, beside `localhost`."""
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if _ip_address(self.address) is None:
            raise UsageError(f"--host takes an IP address of this machine, such as 127.0.0.1, not {self.address}")
        for name in self.names:
            if not name or _host_name(name) != name.lower():
                raise UsageError(f"--allow-host takes one host name, without a scheme, port or wildcard, not {name}")
        if self.token is None and not self.is_local:
            raise UsageError(
                f"with --host or --allow-host other machines can reach the service, so it needs a token; set "
                f"{TOKEN_VARIABLE} to a secret of at least {_MIN_TOKEN} characters"
            )
        if self.token is not None and not re.fullmatch(f"[!-~]{{{_MIN_TOKEN},}}", self.token):
            raise UsageError(f"{TOKEN_VARIABLE} must have at least {_MIN_TOKEN} ASCII characters, and no spaces")

    @property
    def is_local(self) -> bool:
        """Whether only this machine can ask. A host name on loopback means that a proxy stands in front."""
        return ipaddress.ip_address(self.address).is_loopback and not self.names

    def check(self, headers: Headers, public: bool) -> None:
        """Raise HTTPException unless the request may be answered. What is `public` needs no token and may be linked."""
        host = headers.get("host", "").lower()
        if not self._answers_to(_host_name(host)):
            raise HTTPException(403, "this host name is not served; use the service's address, or give it --allow-host")
        foreign = headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}")
        # A browser names no origin when another site's page merely embeds an address.
        if foreign or (not public and headers.get("sec-fetch-site") in ("cross-site", "same-site")):
            raise HTTPException(403, "pages from other origins may not use this service")
        if self.token and not public:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not (hmac.compare_digest(given.strip().encode(), self.token.encode()) and scheme.lower() == "bearer"):
                message = "the token is missing or wrong; send it as `Authorization: Bearer TOKEN`"
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def _answers_to(self, name: str) -> bool:
        """A web site can point a name of its own at this machine (DNS rebinding). It cannot do so with an address."""
        if address := _ip_address(name):
            return address.is_loopback or not self.is_local
        return name in ("localhost", *map(str.lower, self.names))


def _host_name(host: str) -> str:
    """Return a Host header without its port, or nothing if it is malformed."""
    match = _HOST.fullmatch(host.lower())
    return (match["address"] or match["name"]) if match else ""


def _ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
