"""The options that a URL's fsspec clients get: the user's, over defaults of ours."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_S3 = ("s3", "s3a")

_SECRET_NAME = re.compile(r"secret|token|pass|key|credential|auth|cookie|connection_string", re.IGNORECASE)
# A shorter value could be any word of a message.
_SHORTEST_SECRET = 6


def options_for(protocols: Sequence[str], layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """As `url_to_fs` takes them: those of a chain's later links are under their protocols."""
    import fsspec

    known = fsspec.available_protocols()
    options: dict[str, Any] = {"use_listings_cache": False}
    for layer in layers:
        for key, value in layer.items():
            if not (key in known and isinstance(value, Mapping)):
                options[key] = value
            elif key in protocols[1:]:
                options[key] = {**options.get(key, {}), **value}
        options.update(layer.get(protocols[0], {}))
    for protocol in protocols[1:]:
        options[protocol] = _with_defaults(protocol, options.get(protocol, {}))
    return _with_defaults(protocols[0], options)


def _with_defaults(protocol: str, options: dict[str, Any]) -> dict[str, Any]:
    import fsspec

    # fsspec's own configuration, such as FSSPEC_S3_* variables, would give way to our defaults.
    given = {**fsspec.config.conf.get(protocol, {}), **options}
    if protocol in _S3 and os.environ.keys().isdisjoint(["AWS_RETRY_MODE", "AWS_MAX_ATTEMPTS"]):
        # The "standard" mode stops retrying once a few dozen requests have failed together.
        retries = {"mode": "legacy", "total_max_attempts": 6}
        return {**given, "config_kwargs": {"retries": retries, **(given.get("config_kwargs") or {})}}
    if protocol in ("http", "https") and "get_client" not in given:
        from aiordd.fs.remote.http_session import open_session

        # As options of the session, these would go to every origin.
        session = dict(given.get("client_kwargs") or {})
        private = {name: session.pop(name) for name in ("auth", "cookies") if name in session}
        return {"get_client": open_session, "encoded": True, **private, **given, "client_kwargs": session}
    return options


def secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from secrets_in(value)
        elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(str(name)):
            yield value
