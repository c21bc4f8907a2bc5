"""The URL that `remote=` takes, and the client's settings that it stands for."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

TIMEOUT = 2.0  # seconds of silence; `?socket_timeout=` in the URL overrides it
_SCHEMES = ("redis", "rediss", "valkey", "valkeys")
_OPTIONS = ("db", "username", "password", "socket_timeout")
_EXAMPLE = '"redis://host:6379/0" or, with TLS and a password, "rediss://:password@host:6379/0"'
_CERTIFICATE_CHECKS = {"0": "none", "false": "none", "1": "optional", "2": "required", "true": "required"}


class Endpoint(NamedTuple):
    """Where one server listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Address:
    """A server's URL, and a form of it without the password."""

    shown: str
    url: str = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "Address":
        """No error quotes the URL: in a malformed one, any part may be the password."""
        if not isinstance(url, str):
            raise TypeError(f"remote= takes a URL as text, not {type(url).__name__}, such as {_EXAMPLE}.")
        url = url.strip()
        if url.partition("://")[0] not in _SCHEMES:
            raise ValueError(f"remote= must start with redis://, rediss://, valkey:// or valkeys://, as in {_EXAMPLE}.")
        shown = None
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            database = parts.path.strip("/")
            if parts.hostname and (database.isdecimal() or not database) and "#" not in url and "@" not in parts.query:
                shown = f"{parts.scheme}://{Endpoint(parts.hostname, parts.port or 6379)}"
        if shown is None:
            raise ValueError(
                f"remote= is not a URL of the form {_EXAMPLE}. Of a cluster, give any one node. "
                "Write special characters in a password with urllib.parse.quote(password, safe='')."
            )
        address = cls(shown, url)
        valid = False
        with contextlib.suppress(TypeError, ValueError, library().ValkeyError):
            known = all(name in _OPTIONS or name.startswith("ssl_") for name in parse_qs(parts.query))
            kind, settings = address.settings()
            kind(**settings)
            valid = known and 0 < settings["socket_timeout"] < math.inf
        if not valid:
            raise ValueError(
                f"remote= has an unknown or invalid option after its '?'. It takes {', '.join(_OPTIONS)} and, "
                "with rediss://, the client's ssl_ options such as ssl_ca_certs. ssl_cert_reqs is none, optional or "
                "required, and none cannot go with ssl_check_hostname=true."
            )
        return address

    def settings(self) -> tuple[Any, dict[str, Any]]:
        """The client's connection class and its arguments."""
        pool = library().ConnectionPool.from_url(self.url)
        defaults = {"socket_timeout": TIMEOUT, "port": 6379, "lib_name": None, "lib_version": None}
        settings: dict[str, Any] = {**defaults, **pool.connection_kwargs}
        if self.url.startswith(("rediss:", "valkeys:")):
            typed = str(settings.get("ssl_cert_reqs", "required")).lower().removeprefix("ssl.").removeprefix("cert_")
            check = settings["ssl_cert_reqs"] = _CERTIFICATE_CHECKS.get(typed, typed)
            if settings.setdefault("ssl_check_hostname", check != "none") and check == "none":
                raise ValueError("A name cannot be checked without its certificate.")
        return pool.connection_class, settings

    @property
    def endpoint(self) -> Endpoint:
        settings = self.settings()[1]
        return Endpoint(settings["host"], settings["port"])


def library() -> Any:
    try:
        import valkey
    except ImportError as error:
        raise ImportError(
            'remote= needs the Valkey client. Install it with: pip install valkey (the extra "remote")'
        ) from error
    return valkey
