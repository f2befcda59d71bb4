"""Loopback HTTP servers for tests: a webhook receiver and a fault-injecting proxy."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from standardwebhooks import Webhook

WEBHOOK_SECRET = "whsec_" + "c2VjcmV0" * 4


class LoopbackHttpServer(ThreadingHTTPServer):
    """HTTP server that runs in a background thread on a free loopback port.

    Subclasses implement `create_response(method, path, headers, body)`, which returns (status, headers,
    body), or None to close the connection without a response.
    """

    request_queue_size = 256

    def __init__(self):
        class LoopbackRequestHandler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def send_generated_response(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                response = self.server.create_response(self.command, self.path, dict(self.headers), body)
                if not response:
                    self.close_connection = True
                    return
                status, headers, body = response
                self.send_response_only(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = send_generated_response

        super().__init__(("127.0.0.1", 0), LoopbackRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, address):
        """Suppress the traceback, because tests kill clients in the middle of a request."""

    def __exit__(self, *exception_info):
        self.shutdown()
        super().__exit__(*exception_info)


class WebhookReceiver(LoopbackHttpServer):
    """Server that verifies each webhook's signature and responds with the HTTP status `status`.

    `calls` records (webhook ID, payload, response status) for each valid request.
    """

    def __init__(self):
        self.status, self.calls = 204, []
        super().__init__()
        self.settings = {"webhook_url": f"{self.url}/hook", "webhook_secret": WEBHOOK_SECRET}

    def create_response(self, method, path, headers, body):
        webhook_id = headers["webhook-id"]
        payload = Webhook(WEBHOOK_SECRET).verify(body, headers)
        self.calls.append((webhook_id, payload, status := self.status))
        return status, {}, b""

    def get_delivered_payloads(self):
        """Return the payloads that received a successful response, by job or batch ID."""
        return {payload["data"]["id"]: payload for _, payload, status in list(self.calls) if status < 300}


class FaultInjectionProxy(LoopbackHttpServer):
    """Proxy that forwards requests to `upstream_url` and records (method, path) in `received_requests`.

    If `get_fault(method, path)` returns (status, S3 error code), that error is sent instead. If
    `should_drop_response(method, path)` is true, the request is forwarded but its response is discarded.
    """

    def __init__(self, upstream_url):
        self.received_requests, self.get_fault = [], lambda method, path: None
        self.should_drop_response = lambda method, path: False
        self._upstream_address = urlsplit(upstream_url).netloc
        super().__init__()

    def create_response(self, method, path, headers, body):
        self.received_requests.append((method, path))
        if fault := self.get_fault(method, path):
            return fault[0], {}, f"<Error><Code>{fault[1]}</Code></Error>".encode() * (method != "HEAD")
        connection = http.client.HTTPConnection(self._upstream_address)
        connection.request(method, path, body, headers)
        upstream_response = connection.getresponse()
        response_headers = {
            name.title(): value
            for name, value in upstream_response.getheaders()
            if name.lower() != "transfer-encoding"
        }
        response = upstream_response.status, response_headers, upstream_response.read()
        connection.close()
        return None if self.should_drop_response(method, path) else response
