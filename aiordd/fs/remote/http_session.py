"""An aiohttp session that sends URLs as they are given, and keeps headers from other origins."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

# These say nothing of who is asking.
_PUBLIC_HEADERS = {"accept", "accept-encoding", "range", "user-agent"}


async def open_session(trace_configs: Any = (), **options: Any) -> aiohttp.ClientSession:
    redirects = aiohttp.TraceConfig()
    redirects.on_request_redirect.append(_leave_headers_behind)
    options = {"request_class": _Request, "requote_redirect_url": False, **options}
    return aiohttp.ClientSession(trace_configs=[*trace_configs, redirects], **options)


class _Request(aiohttp.ClientRequest):
    """Escapes only what cannot be sent, since a signature covers a URL's very spelling."""

    def __init__(self, method: str, url: URL, **options: Any) -> None:
        target = quote(re.sub(r"%(?![0-9a-fA-F]{2})", "%25", url.raw_path_qs), safe="%!$&'()*+,/:;=?@[]")
        super().__init__(method, URL(f"{URL(str(url.origin()))}{target}", encoded=True), **options)


async def _leave_headers_behind(_: object, __: object, redirect: aiohttp.TraceRequestRedirectParams) -> None:
    """aiohttp drops only Authorization and Cookie, and sends these same headers to the new URL."""
    old = redirect.response.url
    with suppress(ValueError):
        new = old.join(URL(redirect.response.headers.get("Location", "//")))
        is_upgrade = (old.port, new.scheme, new.port) == (80, "https", 443)
        if new.host == old.host and (is_upgrade or (new.scheme, new.port) == (old.scheme, old.port)):
            return
    for name in {name.lower() for name in redirect.headers} - _PUBLIC_HEADERS:
        del redirect.headers[name]
