"""Who may call: the Host and Origin checks, the key and the page's cookie."""

from __future__ import annotations

import hmac
import ipaddress
import logging
import re
import secrets
import time
from functools import lru_cache

from starlette.exceptions import HTTPException
from starlette.requests import cookie_parser

from gridsight.core.errors import SettingsError
from gridsight.core.files import state_dir, write_atomically
from gridsight.settings.service import ServiceSettings

log = logging.getLogger(__name__)

SESSION_SECONDS = 30 * 24 * 3600
_CLOCK_SLACK_SECONDS = 24 * 3600
_PORT = re.compile(r":\d*$")


@lru_cache(maxsize=32)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def key_needed() -> HTTPException:
    detail = "the key is missing or wrong; send it as 'Authorization: Bearer KEY'"
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


class Access:
    def __init__(self, settings: ServiceSettings, address: str) -> None:
        """`address` is the IP address that the service listens on."""
        loopback = is_loopback(address)
        self._key = _key_in_force(settings, loopback).encode()
        self._sites = {site.lower() for site in settings.allowed_hosts}
        self._names = {_host_name(site) for site in (*self._sites, settings.host)}
        self._checks_host = loopback or bool(self._sites)
        # Browsers share cookies between a host's ports, where another gridsight may listen.
        self.cookie_name = f"gridsight_{self._sign('cookie name')[:8]}"

    def check_site(self, headers: dict[bytes, bytes]) -> None:
        """Keeps web pages of other sites from using the browser of someone who can reach the service."""
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if self._checks_host and host:
            name = _host_name(host)
            if name not in self._names and not is_loopback(name):
                raise HTTPException(403, f"the Host '{host}' is not this service's; add it to allowed_hosts if it is")
        if b"origin" in headers:
            origin = headers[b"origin"].decode("latin-1").lower()
            site = origin.partition("://")[2]
            # The port counts: SameSite does not keep a host's other ports from using the cookie.
            if not site or (site != host and site not in self._sites):
                raise HTTPException(403, f"pages from '{origin}' may not call this service; see allowed_hosts")

    def admits(self, headers: dict[bytes, bytes]) -> bool:
        return self.has_key(headers) or self._has_session(headers.get(b"cookie", b"").decode("latin-1"))

    def has_key(self, headers: dict[bytes, bytes]) -> bool:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        return self.is_key(token.strip() if scheme.lower() == b"bearer" else b"")

    def is_key(self, candidate: bytes) -> bool:
        """Where no key is needed, anything is."""
        return not self._key or hmac.compare_digest(candidate, self._key)

    def new_session(self) -> str:
        """A cookie's value. It does not reveal the key, and ends when the key changes."""
        expiry = str(int(time.time()) + SESSION_SECONDS)
        return f"{expiry}.{self._sign(expiry)}"

    def _has_session(self, cookies: str) -> bool:
        session = re.fullmatch(r"([0-9]{1,12})\.([0-9a-f]+)", cookie_parser(cookies).get(self.cookie_name, ""))
        if not session or not hmac.compare_digest(session[2], self._sign(session[1])):
            return False
        # One from a clock that was years ahead must not last for years, nor any while the clock says 1970.
        return 0 < int(session[1]) - time.time() <= SESSION_SECONDS + _CLOCK_SLACK_SECONDS

    def _sign(self, text: str) -> str:
        return hmac.new(self._key, text.encode(), "sha256").hexdigest()


def _host_name(host: str) -> str:
    return _PORT.sub("", host.lower())


def _key_in_force(settings: ServiceSettings, loopback: bool) -> str:
    """Empty where none is needed."""
    if settings.auth == "none":
        if not loopback:
            log.warning("auth is none: anyone who can reach this address can use the service")
        return ""
    if settings.api_key:
        return settings.api_key.get_secret_value()
    # A name in allowed_hosts means a proxy, which brings the network to the loopback address.
    private = loopback and not settings.allowed_hosts
    return "" if private and settings.auth == "auto" else _stored_key()


def _stored_key() -> str:
    path = state_dir() / "api-key"
    try:
        key = path.read_text(encoding="utf-8-sig") if path.exists() else ""
        key = key.replace("\0", "").strip()  # a power cut may leave zeros
        if key:
            log.info("requests need the key in %s", path)
        else:
            key = secrets.token_urlsafe(32)
            write_atomically(path, f"{key}\n".encode())
            log.warning("requests need a key; made one and stored it in %s: %s", path, key)
    except (OSError, UnicodeDecodeError) as error:
        raise SettingsError(
            f"cannot keep a key in {path} ({error}); set GRIDSIGHT_API_KEY, or GRIDSIGHT_STATE_DIR to a writable folder"
        ) from None
    return key
