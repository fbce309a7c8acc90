import json
import logging
import re
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *args: None  # Clients hang up once they have read enough.
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


@pytest.fixture
def web():
    """Serves `files` under /ranges/, under /plain/ without Range, and under /unsized/ without a length.

    Under /short/ a range is cut to 100 kB, and under /no total/ it does not give the file's size.
    """
    site = SimpleNamespace(files={}, requests=[])

    class Web(Handler):
        def do_GET(self):
            _, mode, name = unquote(urlsplit(self.path).path).split("/", 2)
            site.requests.append(self.headers)
            if mode == "forbidden" or name not in site.files:
                return self.reply(403 if mode == "forbidden" else 404)
            body = site.files[name]
            tag = f'"{hash(body)}"'
            if mode in ("ranges", "short", "no total") and (
                asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            ):
                start, end = int(asked[1]), min(int(asked[2]) + 1, len(body))
                end = min(end, start + 100_000) if mode == "short" else end
                total = "*" if mode == "no total" else len(body)
                if start >= len(body):
                    return self.reply(416, Content_Range=f"bytes */{len(body)}")
                return self.reply(
                    206, body[start:end], ETag=tag, Content_Range=f"bytes {start}-{end - 1}/{total}"
                )
            self.reply(200, body, ETag=tag, Content_Length=None if mode == "unsized" else len(body))

    with serving(Web) as site.host:
        site.url = f"http://{site.host}"
        yield site


@pytest.fixture
def hdfs(tmp_path):
    """A WebHDFS name node and data node over a folder. Block n, of 100 bytes, is on node-n."""
    root = tmp_path / "hdfs"
    root.mkdir()

    def status(path):
        found = path.stat()
        return {
            "pathSuffix": path.name,
            "type": "DIRECTORY" if path.is_dir() else "FILE",
            "length": found.st_size,
            "blockSize": 100,
            "fileId": found.st_ino,
        }

    class WebHdfs(Handler):
        def answer(self, value, code=200):
            self.reply(code, json.dumps(value).encode())

        def handle_operation(self):
            url = urlsplit(self.path)
            query = dict(parse_qsl(url.query))
            path = root / unquote(url.path).removeprefix("/webhdfs/v1").lstrip("/")
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if query["op"] in ("CREATE", "APPEND", "OPEN") and "datanode" not in query:
                return self.reply(307, Location=f"http://{self.headers['Host']}{self.path}&datanode=1")
            try:
                self.operate(query["op"], path, query, body)
            except FileNotFoundError:
                self.answer(
                    {"RemoteException": {"exception": "FileNotFoundException", "message": url.path}}, 404
                )

        def operate(self, operation, path: Path, query, body):
            match operation:
                case "GETFILESTATUS":
                    return self.answer({"FileStatus": status(path)})
                case "LISTSTATUS":
                    return self.answer({"FileStatuses": {"FileStatus": [status(p) for p in path.iterdir()]}})
                case "GETFILEBLOCKLOCATIONS":
                    blocks = [
                        {"offset": start, "length": 100, "hosts": [f"node-{start // 100}", "localhost"]}
                        for start in range(0, path.stat().st_size, 100)
                    ]
                    return self.answer({"BlockLocations": {"BlockLocation": blocks}})
                case "OPEN":
                    return self.reply(200, path.read_bytes()[int(query["offset"]) :][: int(query["length"])])
                case "CREATE" | "APPEND":
                    with path.open("wb" if operation == "CREATE" else "ab") as file:
                        file.write(body)
                case "MKDIRS":
                    path.mkdir(parents=True, exist_ok=True)
                case "RENAME":
                    if (target := root / query["destination"].lstrip("/")).exists():
                        return self.answer({"boolean": False})
                    path.rename(target)
                case "DELETE":
                    path.rmdir() if path.is_dir() else path.unlink()
            self.answer({"boolean": True})

        do_GET = do_PUT = do_POST = do_DELETE = handle_operation

    with serving(WebHdfs) as host:
        yield SimpleNamespace(root=root, url=f"webhdfs://{host}")


@pytest.fixture(scope="session")
def s3_server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        try:
            yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        finally:
            server.stop()
            server._server.server_close()


@pytest.fixture
def s3(s3_server):
    """A new bucket. Keys and region are given, so that no client looks for them elsewhere."""
    import s3fs

    options = {
        "key": "testing",
        "secret": "hunter2",
        "endpoint_url": s3_server,
        "client_kwargs": {"region_name": "us-east-1"},
    }
    client = s3fs.S3FileSystem(use_listings_cache=False, **options)
    bucket = f"bucket-{uuid.uuid4().hex}"
    client.call_s3("create_bucket", Bucket=bucket)
    return SimpleNamespace(client=client, bucket=bucket, url=f"s3://{bucket}", options=options)
