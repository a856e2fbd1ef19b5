"""Which requests a server accepts, by their Host, Origin and Authorization headers."""

import hmac
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

HOST_HEADER_PATTERN = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d{1,5})?")


@dataclass(frozen=True)
class AccessPolicy:
    token: str | None = field(default=None, repr=False)
    host_names: frozenset[str] = frozenset()  # in lowercase; accepted besides localhost and IP addresses

    def is_host_allowed(self, headers: Mapping[str, str]) -> bool:
        """Reject DNS rebinding, which needs a domain name. Any port passes, as a tunnel may change it."""
        match = HOST_HEADER_PATTERN.fullmatch(headers.get("host", "").lower())
        if not match:
            return False
        host = match["address"] or match["name"]
        try:
            ipaddress.ip_address(host)
        except ValueError:
            return host == "localhost" or host in self.host_names
        return True

    def is_origin_allowed(self, headers: Mapping[str, str]) -> bool:
        """Reject a request that a browser sends for another site's page. Other clients send no Origin."""
        host = headers.get("host", "").lower()
        return "origin" not in headers or headers["origin"].lower() in (f"http://{host}", f"https://{host}")

    def is_authorized(self, headers: Mapping[str, str]) -> bool:
        if self.token is None:
            return True
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        is_equal = hmac.compare_digest(credentials.strip().encode(), self.token.encode())
        return scheme.lower() == "bearer" and is_equal
