"""Serves a fake Google Cloud Storage on loopback. TensorFlow's real client uses it as a proxy.

The server runs in the test's process. So the few TensorFlow calls that hold the GIL, such as
loading a checkpoint, would wait for it forever.
"""

import contextlib
import http.server
import json
import re
import ssl
import threading
import urllib.parse

import trustme

from support import snapshot, write_files

BUCKET = "gs://bucket"


class FakeStore(http.server.ThreadingHTTPServer):
    """Stores objects under flat keys, and supports neither appending nor renaming.

    A test may set `refuse(method, key)` to return the HTTP status with which a request fails.
    """

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        authority = trustme.CA()
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("www.googleapis.com", "storage.googleapis.com").configure_cert(
            self.tls
        )
        certificate = str(folder / "authority.pem")
        authority.cert_pem.write_to_path(certificate)
        self.environment = {
            "https_proxy": f"http://127.0.0.1:{self.server_port}",
            "no_proxy": "127.0.0.1",
            "CURL_CA_BUNDLE": certificate,
            # Without a token, the client would look for real credentials.
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "token",
        }
        self.objects = {}
        self.requests = []
        self.bytes_served = 0
        self.refuse = lambda method, key: None
        self.counting = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def upload(self, folder, prefix):
        self.objects |= {f"{prefix}/{name}": data for name, data in snapshot(folder).items()}
        return f"{BUCKET}/{prefix}"

    def download(self, prefix, folder):
        keys = [key for key in self.objects if key.startswith(f"{prefix}/") and key[-1] != "/"]
        return write_files(folder, {k.removeprefix(f"{prefix}/"): self.objects[k] for k in keys})


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        with (
            contextlib.suppress(OSError),
            self.server.tls.wrap_socket(self.connection, server_side=True) as inner,
        ):
            _Handler(inner, self.client_address, self.server)
        self.close_connection = True

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        body = b""
        is_chunked = self.headers.get("Transfer-Encoding") == "chunked"
        while is_chunked and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        if is_chunked:
            self.rfile.readline()
        keys = re.findall(r"(?:/o|^/bucket)/([^/]+)", url.path)
        keys = [*map(urllib.parse.unquote, keys)] or [query.get("name", query.get("prefix", ""))]
        kinds = {
            "READ": url.path.startswith("/bucket/"),
            "BEGIN": url.path.startswith("/upload/") and self.command == "POST",
            "COPY": "/rewriteTo/" in url.path,
            "LIST": url.path.endswith("/o") and self.command == "GET",
            "STAT": self.command == "GET",
        }
        method = next((kind for kind, matches in kinds.items() if matches), self.command)
        self.server.requests.append((method, keys[-1]))
        status = self.server.refuse(method, keys[-1])
        try:
            status, data = (status, b"") if status else self._answer(method, keys, query, body)
        except KeyError:
            status, data = 404, b""
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        if method == "BEGIN":
            self.send_header("Location", f"https://www.googleapis.com{self.path}")
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_DELETE = do_GET

    def _answer(self, method, keys, query, body):
        objects = self.server.objects
        key = keys[-1]
        if method == "READ":
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            part = objects[key][first : last + 1]
            with self.server.counting:
                self.server.bytes_served += len(part)
            return (206 if part else 416), part
        if method == "LIST":
            suffixes = sorted(name[len(key) :] for name in list(objects) if name.startswith(key))
            nested = [suffix for suffix in suffixes if "/" in suffix and "delimiter" in query]
            items = [{"name": key + suffix} for suffix in suffixes if suffix not in nested]
            prefixes = sorted({f"{key}{suffix.partition('/')[0]}/" for suffix in nested})
            return 200, {"items": items, "prefixes": prefixes}
        if method == "STAT" and key:
            data = objects[key]
            generation = hash(data) % 10**9
            updated = f"2020-01-01T00:00:{generation % 60:02}.{generation % 1000:03}Z"
            return 200, {"size": str(len(data)), "generation": str(generation), "updated": updated}
        if method == "PUT":
            objects[key] = body
        elif method == "COPY":
            objects[key] = objects[keys[0]]
        elif method == "DELETE":
            del objects[key]
        return 200, {"done": True}
