"""Files behind URLs, through fsspec. Nothing imports this until a URL is used."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorkeep.files import urls
from tensorkeep.remote.connection import Connection
from tensorkeep.remote.store import Store

_S3 = ("s3://", "s3a://")
_S3_OPTIONS = (
    *("anon", "config_kwargs", "endpoint_url", "key", "profile", "requester_pays"),
    *("s3_additional_kwargs", "secret", "token", "use_ssl"),
    *("default_block_size", "version_aware"),
)


def connect(url: str, options: Mapping[str, Any]) -> Store:
    # One call may have a URL of each kind, and has one set of options.
    address = urls.split_caches(url)[1]
    foreign = _S3_OPTIONS if urls.is_web(url) else ("headers",) if address.startswith(_S3) else ()
    connection = Connection(url, {k: v for k, v in options.items() if k not in foreign})
    if urls.is_web(url):
        from tensorkeep.remote.web import WebStore

        return WebStore(connection, url, address)
    if address.startswith(_S3):
        from tensorkeep.remote.s3 import S3Store

        return S3Store(connection, url, connection.path)
    if address.startswith("hf://"):
        from tensorkeep.remote.hub import HubStore

        return HubStore(connection, url, connection.path)
    return Store(connection, url, connection.path)
