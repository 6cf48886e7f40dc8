"""Runs moto's S3 server on loopback, behind a proxy that a test can make fail.

The server is a process of its own. It is given mock keys, and no client asks a metadata server.
"""

import contextlib
import http.client
import http.server
import subprocess
import sys
import threading
import urllib.parse
import uuid

from support import snapshot, write_files

KEY, SECRET = "AKIAMOCKMOCKMOCK1234", "mock-secret-that-must-not-be-shown"
DROP = "drop"
_SERVE = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""
_DENIAL = b"<Error><Code>AccessDenied</Code><Message>Access Denied for %s</Message></Error>"


class S3Server(http.server.ThreadingHTTPServer):
    """A test may set `refuse(method, key)` to return an HTTP status, or DROP."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Proxy)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._moto = subprocess.Popen([sys.executable, "-c", _SERVE], **pipes)
        self.moto_port = int(self._moto.stdout.readline())
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "AWS_MAX_ATTEMPTS": "1",
        }
        self.refuse, self.requests = lambda method, key: None, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()
        self._moto.kill()
        self._moto.communicate()

    def handle_error(self, *_):
        pass  # A killed job leaves its connections half open.

    def new_bucket(self):
        self.refuse, self.requests = lambda method, key: None, []
        return Bucket(self)


class Bucket:
    """Reaches a bucket through boto3, and past the proxy."""

    def __init__(self, server):
        import boto3

        self.server, self.name = server, uuid.uuid4().hex[:12]
        self.url = f"s3://{self.name}"
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        address = f"http://127.0.0.1:{server.moto_port}"
        self.client = boto3.client("s3", "us-east-1", endpoint_url=address, **keys)
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def listed(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return [each["Key"] for page in pages for each in page.get("Contents", [])]

    def upload(self, folder, prefix):
        for name, data in snapshot(folder).items():
            self.put(f"{prefix}/{name}", data)
        return f"{self.url}/{prefix}"

    def download(self, prefix, folder):
        keys = self.listed(f"{prefix}/")
        return write_files(folder, {key.removeprefix(f"{prefix}/"): self.get(key) for key in keys})


class _Proxy(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        method = "LIST" if "list-type" in query else self.command
        key = query.get("prefix") or urllib.parse.unquote(url.path[1:].partition("/")[2])
        self.server.requests.append((method, key))
        refusal = self.server.refuse(method, key)
        if refusal == DROP or len(body) < length:
            self.close_connection = True
        elif refusal:
            text = _DENIAL % KEY.encode() if refusal == 403 else b""
            self._answer(refusal, [("Content-Length", str(len(text)))], text)
        else:
            self._forward(body)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def _forward(self, body):
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        moto = http.client.HTTPConnection("127.0.0.1", self.server.moto_port)
        with contextlib.closing(moto):
            moto.request(self.command, self.path, body, headers)
            response = moto.getresponse()
            kept = [pair for pair in response.getheaders() if pair[0].lower() != "connection"]
            self._answer(response.status, kept, response.read())

    def _answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
