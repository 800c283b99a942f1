"""URLs as text: telling them from paths, taking them apart, and showing them without secrets."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

# These are compiled only if a URL is met.
# Two letters at least, so that `C://data` stays a path. fsspec chains protocols with `::`.
_URL = r"(?:[a-z][\w+.-]+::)*[a-z][\w+.-]+://"
_CACHES = r"(?:(?:filecache|simplecache|blockcache|cached)::)*"
# A user's name or a token; or a password, which may hold a `/`, `?` or `#` that nobody escaped.
_LOGIN = r"(?<=://)(?:[^/?#]*|[^/?#:\[]*:(?!:|\d+(?:[/?#:]|$))(?:[^?#]*|[^@\s]*))@"
_QUERY = r"(://[^\s'\"?]*)\?[^\s'\"]*"


class Url(str):
    """A URL with the options that its store needs. The places derived from it have them too."""

    options: Mapping[str, Any]

    @property
    def has_secrets(self) -> bool:
        return bool(self.options or secrets_in(self))

    @property
    def shown(self) -> str:
        return shown(self)

    def __repr__(self) -> str:
        return repr(self.shown)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process needs the credentials, but a checkpoint must not get them."""
        if sys._getframe(1).f_globals.get("__name__") == "torch.serialization":
            return str, (shown(self),)
        return with_options, (str(self), self.options)


def with_options(text: str, options: Mapping[str, Any]) -> Url:
    url = Url(text)
    url.options = options
    return url


def is_url(path: str) -> bool:
    return "://" in path and re.match(_URL, path, re.IGNORECASE) is not None


def is_web(url: str) -> bool:
    return split_caches(url)[1][:8].lower().startswith(("http://", "https://"))


def web_address_in(url: str) -> str | None:
    """The web address that `url` is, or that ends its chain, as in `zip://a::https://b`."""
    found = re.search(r"(?:^|::)(https?://.*)", url, re.IGNORECASE)
    return found[1] if found else None


def split_caches(url: str) -> tuple[str, str]:
    """The caches that `url` begins with, such as `filecache::`, and the URL behind them."""
    caches = found[0] if (found := re.match(_CACHES, url)) else ""
    return caches, url[len(caches) :]


def without_inner_caches(url: str) -> str:
    """`url` without the caches in the middle of its chain, as in `zip://a::filecache::s3://b`."""
    caches, rest = split_caches(url)
    return caches + re.sub(f"::{_CACHES}", "::", rest)


def shown(url: str) -> str:
    """`url` without its login and its query, which is where a signature or a token goes."""
    url = re.sub(_LOGIN, "", url)
    return url.partition("?")[0]


def secrets_in(url: str) -> list[str]:
    """The login and the query of `url`, and the values in them."""
    logins = [login[:-1] for login in re.findall(_LOGIN, url)]
    query = url.partition("?")[2]
    passwords = [login.partition(":")[2] for login in logins]
    values = [pair.partition("=")[2] for pair in query.split("&")]
    found = [*logins, *passwords, query, *values]
    return [secret for secret in (*found, *map(unquote, found)) if secret]


def scrubbed(text: str, secrets: Iterable[str]) -> str:
    """A library's message without `secrets`, nor the login and query of any URL that it quotes."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
    return re.sub(_QUERY, r"\1", re.sub(r"(?<=://)[^\s/]*@", "", text))


def split(url: str) -> tuple[str, str]:
    """The URL of the folder, and the last name."""
    head, tail = _around_path(url)
    protocol, _, path = head.partition("://")
    folder, _, name = path.rstrip("/").rpartition("/")
    return _like(url, f"{protocol}://{folder}{tail}"), unquote(name) if is_web(url) else name


def join(url: str, name: str) -> str:
    head, tail = _around_path(url)
    slash = "" if head.endswith("/") else "/"
    return _like(url, f"{head}{slash}{quote(name) if is_web(url) else name}{tail}")


def _like(url: str, text: str) -> str:
    return with_options(text, url.options) if isinstance(url, Url) else text


def _around_path(url: str) -> tuple[str, str]:
    """Up to the end of the path, and what follows: a web query, or the archive that holds it."""
    end = re.compile(r"[?#]|$" if is_web(url) else r"::(?=[\w+.-]+(?:::|://))|$")
    found = end.search(url, url.index("://"))
    at = found.start() if found else len(url)
    return url[:at], url[at:]
