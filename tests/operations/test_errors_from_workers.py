import collections
import errno
import socket
import sys
import threading
import traceback
import types
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import httpx
import pytest

SECRET = "hunter2"
HEADERS = {"Authorization": f"Bearer {SECRET}"}


@pytest.fixture(scope="module")
def url():
    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(302 if self.path == "/moved" else 503)
            for name, value in {"Location": "/busy", "Retry-After": "7", "Content-Length": "4"}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"busy")

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Busy) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


async def arrived(rdd, kind):
    with pytest.raises(kind) as caught:
        await rdd.collect()
    repr(caught.value)
    printed = "".join(traceback.format_exception(caught.value))
    assert str(caught.value) in printed
    assert SECRET not in printed
    return caught.value


async def raised(ctx, make, kind):
    def fail(_):
        raise make()

    return await arrived(ctx.range(1).map(fail), kind)


async def fetch(address):
    async with aiohttp.ClientSession(headers=HEADERS) as session, session.get(address) as response:
        response.raise_for_status()


@pytest.mark.parametrize(("path", "redirects"), [("/busy", 0), ("/moved", 1)])
async def test_aiohttp(pctx, url, path, redirects):
    error = await arrived(pctx.parallelize([url + path]).map(fetch, on="workers"), aiohttp.ClientError)
    assert type(error) is aiohttp.ClientResponseError
    assert str(error).startswith("503, message='Service Unavailable'") and f"'{url}/busy'" in str(error)
    assert (error.status, error.headers["retry-after"], error.request_info.method) == (503, "7", "GET")
    assert len(error.history) == redirects


async def test_aiohttp_without_a_connection(pctx):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        rdd = pctx.parallelize([f"http://127.0.0.1:{deaf.getsockname()[1]}"]).map(fetch, on="workers")
        error = await arrived(rdd, aiohttp.ClientConnectorError)
    assert error.errno == error.os_error.errno == errno.ECONNREFUSED


async def test_httpx_with_a_response_that_cannot_be_pickled(pctx, url):
    def get(address):
        response = httpx.get(address, headers=HEADERS, trust_env=False)
        response.lock = threading.Lock()
        response.raise_for_status()

    error = await arrived(pctx.parallelize([url]).map(get), httpx.HTTPStatusError)
    assert "503 Service Unavailable" in str(error)
    assert error.response.status_code == 503


async def test_urllib(pctx, url):
    def get(address):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(urllib.request.Request(address, headers=HEADERS))

    error = await arrived(pctx.parallelize([url]).map(get), urllib.error.HTTPError)
    assert (type(error), str(error)) == (urllib.error.HTTPError, "HTTP Error 503: Service Unavailable")
    assert (error.status, error.headers["retry-after"], error.filename) == (503, "7", url)
    with pytest.raises(AttributeError, match="could not leave"):
        error.read()


class SlottedError(Exception):
    __slots__ = ("lock", "status", "unset")

    def __init__(self):
        self.status, self.lock = 429, threading.Lock()

    def __str__(self):
        with self.lock:
            return f"status {self.status}"


class LockError(Exception):
    def __init__(self):
        self.lock = threading.Lock()

    def __str__(self):
        return f"locked: {self.lock.locked()}"


class SocketError(Exception):
    def __init__(self):
        with socket.socket() as self.socket:
            pass

    def __str__(self):
        return f"{self.socket.family.name}, descriptor {self.socket.fileno():d}"


@pytest.mark.parametrize("kind", [SlottedError, LockError, SocketError])
async def test_a_message_made_from_what_cannot_travel(ctx, kind):
    error = await raised(ctx, kind, kind)
    assert (type(error), str(error)) == (kind, str(kind()))


async def test_an_error_that_cannot_print_itself(pctx):
    class BrokenError(Exception):
        def __str__(self):
            raise RuntimeError

        __repr__ = __str__

    class ChoosyError(LockError):
        def __str__(self):
            return {type(threading.Lock()): "a lock"}[type(self.lock)]

    assert (await raised(pctx, lambda: BrokenError(404), BrokenError)).args == (404,)
    assert str(await raised(pctx, ChoosyError, ChoosyError)) == "a lock"


async def test_containers_keep_what_can_travel(pctx):
    Reply = collections.namedtuple("Reply", "status lock")

    def make():
        error, lock = ValueError(), threading.Lock()
        parts = {"reply": Reply(404, lock), "queue": collections.deque([1, lock]), "cause": LockError()}
        parts.update(itself=parts, error=error)
        error.parts = types.MappingProxyType(parts)
        return error

    parts = (await raised(pctx, make, ValueError)).parts
    assert (type(parts["reply"]), parts["reply"].status, parts["queue"][0]) == (Reply, 404, 1)
    assert "lock object" in str(parts["reply"].lock)
    assert (type(parts["cause"]), str(parts["cause"])) == (LockError, "locked: False")


async def test_a_message_shows_no_more_than_it_did(pctx):
    class Request(dict):
        def __str__(self):
            return "GET /"

    class Hidden(dict):
        def __repr__(self):
            return "<headers>"

    for kind, text in ((Request, "GET /"), (Hidden, "<headers>")):
        error = await raised(
            pctx, lambda kind=kind: ValueError(kind(HEADERS, lock=threading.Lock())), ValueError
        )
        assert (str(error), error.args[0]["Authorization"]) == (text, HEADERS["Authorization"])


async def test_an_argument_whose_class_only_the_worker_has(pctx):
    def make():
        module = sys.modules["only_there"] = types.ModuleType("only_there")
        module.Code = type("Code", (), {"__module__": "only_there", "__str__": lambda _: "E42"})
        return ValueError(module.Code())

    assert str(await raised(pctx, make, ValueError)) == "E42"


async def test_a_group_keeps_its_class(ctx):
    class Failures(ExceptionGroup):
        pass

    error = await raised(ctx, lambda: Failures("one", [LockError()]), Failures)
    assert str(error.exceptions[0]) == "locked: False"


async def test_an_error_whose_own_pickle_drops_its_message(pctx):
    class PoolError(Exception):
        def __reduce__(self):
            return type(self), (None,)

    assert str(await raised(pctx, lambda: PoolError("too many retries"), PoolError)) == "too many retries"
