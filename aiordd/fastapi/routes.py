"""A request's whole route pattern, which names its jobs. The path itself may hold a token or a name."""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from fastapi import routing
from starlette.requests import HTTPConnection

from aiordd.context import Context
from aiordd.fastapi.lifetime import context_of

# Newer releases keep an included router whole, and older ones copy its routes into the app.
_with_prefixes = getattr(routing, "iter_route_contexts", iter)
# For each endpoint that has been called: its patterns, each with a regular expression for its paths.
_found: WeakKeyDictionary[Context, dict[int, list[tuple[str, re.Pattern[str]]]]] = WeakKeyDictionary()


def route_name(connection: HTTPConnection) -> str:
    scope, known = connection.scope, _found.setdefault(context_of(connection), {})
    if id(endpoint := scope["endpoint"]) not in known:
        known[id(endpoint)] = [(it, _regex(it)) for it in _patterns(scope["router"].routes, endpoint)]
    path = scope["path"].removeprefix(scope.get("app_root_path", scope.get("root_path", "")))
    matching = (pattern for pattern, regex in known[id(endpoint)] if regex.fullmatch(path))
    return f"{scope.get('method', 'WEBSOCKET')} {next(matching, getattr(scope.get('route'), 'path', ''))}"


def _patterns(routes: Iterable[Any], endpoint: object, prefix: str = "") -> Iterator[str]:
    for route in _with_prefixes(routes):
        pattern = prefix + (getattr(route, "path", None) or "")
        if getattr(route, "endpoint", None) is endpoint:
            yield pattern
        yield from _patterns(getattr(route, "routes", ()), endpoint, pattern)


def _regex(pattern: str) -> re.Pattern[str]:
    parts = re.split(r"({[^}]*})", pattern)
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = [".*" if part.endswith(":path}") else "[^/]+" for part in parts[1::2]]
    return re.compile("".join(parts))
