"""A loopback proxy that spoils the requests that a test chooses."""

import random
import threading
from collections import Counter
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

from files.conftest import Handler, serving

# A number is answered in the server's place. With the others but "dropped", the server does its work.
FAULTS = [429, 500, 502, 503, "dropped", "reply lost", "500 after", "cut"]
_CODES = {
    429: "TooManyRequests",
    500: "InternalError",
    501: "NotImplemented",
    502: "BadGateway",
    503: "SlowDown",
}


@contextmanager
def faulty_proxy(url):
    """`fault` is given each request, and returns one of FAULTS or None. `requests` and `faults` list them."""
    proxy, lock = SimpleNamespace(fault=lambda request: None, requests=[], faults=[]), threading.Lock()

    class Proxy(Handler):
        timeout = 0.5  # Older aiohttp repeats a dropped request without its body.

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with lock:
                proxy.requests.append(self)
                if fault := proxy.fault(self):
                    proxy.faults.append(fault)
            if fault in _CODES:
                return self.refuse(fault)
            if fault == "dropped":
                return
            del self.headers["Expect"]
            with closing(HTTPConnection(url.removeprefix("http://"))) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                reply = server.getresponse()
                content = reply.read()
            if fault == "500 after":
                self.refuse(500)
            elif fault != "reply lost":
                length = reply.headers["Content-Length"] if self.command == "HEAD" else len(content)
                headers = {name.title().replace("-", "_"): value for name, value in reply.getheaders()}
                headers |= {"Content_Length": length, "Transfer_Encoding": None, "Connection": None}
                self.reply(reply.status, content[: len(content) // 2 if fault == "cut" else None], **headers)

        def refuse(self, status):
            error = f"<Error><Code>{_CODES[status]}</Code><Message>injected</Message></Error>"
            self.reply(status, b"" if self.command == "HEAD" else error.encode(), Retry_After=0)

        def parse_request(self):
            # An HTTP/1.0 server would keep the client waiting for this.
            if (parsed := super().parse_request()) and self.headers.get("Expect"):
                self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            return parsed

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    with serving(Proxy) as host:
        proxy.url = f"http://{host}"
        yield proxy


def first(faults, when):
    """Spoils the first requests for which `when` holds."""
    remaining = iter(faults)
    return lambda request: next(remaining, None) if when(request) else None


def at_random(seed, outage=()):
    """Spoils each request whose number is in `outage`, and one in five of the others.

    Requests come in no fixed order, so chance alone could use up one's retries. Hence a limit for each name.
    """
    numbers, chance, spoilt = iter(range(10**6)), random.Random(seed), Counter()

    def fault(request):
        if next(numbers) in outage:
            return chance.choice([500, "dropped", "reply lost", "500 after"])
        url = urlsplit(request.path)
        name = url.path, *parse_qs(url.query).get("prefix", ())
        if chance.random() >= 0.2 or spoilt[name] == 4:
            return None
        spoilt[name] += 1
        return chance.choice(FAULTS)

    return fault
