"""An HTTP target that records the wakes it is sent."""

import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.waiting import eventually


@dataclass
class Request:
    path: str
    headers: dict
    body: bytes
    at: float

    @property
    def envelope(self):
        return json.loads(self.body)


class Receiver(ThreadingHTTPServer):
    """`reply` is a function of the envelope: it gives a body, (status, body) or (status, body, headers)."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.reply = lambda envelope: {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A daemon that is killed or times out hangs up."""

    @property
    def wakes(self):
        return [request.envelope for request in self.requests]

    def wait_for(self, count=1):
        eventually(lambda: len(self.requests) >= count)
        return self.wakes


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = Request(self.path, dict(self.headers), body, time.time())
        self.server.requests.append(request)
        reply = self.server.reply(request.envelope)
        status, body, *headers = reply if isinstance(reply, tuple) else (200, reply)
        if not isinstance(body, bytes):
            body = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(*headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
