"""S3 and HTTP servers on loopback, which log their requests."""

import contextlib
import logging
import threading
import uuid

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

KEY, SECRET = "AKIATESTTESTTESTTEST", "a-secret-that-must-not-leak"
SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


class Server:
    """Wraps a WSGI application. `before(method, path, environ)` may return an error status."""

    def __init__(self, application):
        self._application, self.requests, self.before = application, [], lambda *_: None
        self.url = None

    def __call__(self, environ, respond):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append("LIST" if "list-type" in environ["QUERY_STRING"] else method)
        if status := self.before(method, path, environ):
            respond(status, [("Content-Length", str(len(SLOW_DOWN)))])
            return [SLOW_DOWN]
        return self._application(environ, respond)


@contextlib.contextmanager
def serving(application):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    listener = make_server("127.0.0.1", 0, server := Server(application), threaded=True)
    server.url = f"http://127.0.0.1:{listener.port}"
    threading.Thread(target=listener.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        listener.shutdown()
        listener.server_close()


@contextlib.contextmanager
def s3_server():
    with serving(DomainDispatcherApplication(create_backend_app)) as server:
        client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=server.url,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
        )
        client.create_bucket(Bucket=(bucket := uuid.uuid4().hex))
        server.root, server.options = f"s3://{bucket}", {"endpoint_url": server.url}
        server.options |= {"key": KEY, "secret": SECRET}
        server.env = {"AWS_ENDPOINT_URL": server.url, "AWS_ACCESS_KEY_ID": KEY}
        server.env["AWS_SECRET_ACCESS_KEY"] = SECRET
        server.put = lambda key, body: client.put_object(Bucket=bucket, Key=key, Body=body)
        yield server
