"""S3, HTTP and Hugging Face Hub servers on loopback, which log their requests."""

import contextlib
import hashlib
import json
import logging
import threading
import uuid
from urllib.parse import quote

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.exceptions import NotFound
from werkzeug.serving import make_server
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

KEY, SECRET = "AKIATESTTESTTESTTEST", "a-secret-that-must-not-leak"
SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


class Server:
    """Wraps a WSGI application. `before(method, path, environ)` may return an error status.

    Such an error is sent with `error_headers`. `requests` leaves out the probes of its health,
    which come whenever a reply happens to take a second.
    """

    def __init__(self, application):
        self._application, self.requests, self.before = application, [], lambda *_: None
        self.url, self.error_headers = None, {}

    def __call__(self, environ, respond):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        if "/.ssdcache-probe-" not in path:
            self.requests.append("LIST" if "list-type" in environ["QUERY_STRING"] else method)
        if status := self.before(method, path, environ):
            respond(status, [("Content-Length", str(len(SLOW_DOWN))), *self.error_headers.items()])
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


class Repository:
    """The Hub's API for one dataset, `lab/pets`. Names that end in .bin are stored as with LFS.

    With a `store`, it redirects as the Hub does: to that server for LFS files, and to a cache of
    its own for the others. Without, it sends the bytes itself, as a mirror does.
    """

    def __init__(self):
        self._commits, self._head = {}, None
        self.store, self.signature = None, "first"

    def commit(self, files):
        self._head = hashlib.sha1(b"%d" % len(self._commits)).hexdigest()
        self._commits[self._head] = self._commits.get("main", {}) | files
        self._commits["main"] = self._commits[self._head]

    def _entry(self, name, commit="main"):
        body = self._commits[commit].get(name)
        if body is None:
            return {"type": "directory", "path": name, "oid": "0" * 40}
        entry = {"type": "file", "path": name, "size": len(body)}
        entry["oid"] = hashlib.sha1(b"blob %d\0%s" % (len(body), body)).hexdigest()
        if name.endswith(".bin"):
            digest = hashlib.sha256(body).hexdigest()
            entry["lfs"] = {"oid": digest, "size": len(body), "pointerSize": 130}
        return entry

    def _answer(self, request):
        missing = Response("", 404, {"X-Error-Code": "EntryNotFound"})
        match request.path.strip("/").split("/"):
            case ["api", "datasets", "lab", "pets", "tree", "main", *folder]:
                paths = [name.split("/") for name in self._commits["main"]]
                depth = len(folder)
                names = {"/".join(path[: depth + 1]) for path in paths if path[:depth] == folder}
                return Response(json.dumps(list(map(self._entry, names)))) if names else missing
            case ["blobs", commit, *path]:
                if request.args["signature"] != self.signature or request.authorization:
                    return Response("", 403)
                body = self._commits[commit]["/".join(path)]
                reply = Response(body, headers={"ETag": '"of-the-store"'})
                return reply.make_conditional(request, True, len(body))
            case ["api", "resolve-cache", commit, *path]:
                return self._file(request, commit, "/".join(path))
            case ["api", "datasets", "lab", "pets", *_]:
                return Response(json.dumps({"id": "lab/pets", "sha": self._head}))
            case ["datasets", "lab", "pets", "resolve", revision, *path]:
                if (name := "/".join(path)) not in self._commits[revision]:
                    return missing
                commit = self._head if revision == "main" else revision
                return (self._redirect if self.store else self._file)(request, commit, name)
        return Response("", 404, {"X-Error-Code": "RepoNotFound"})

    def _file(self, request, commit, name):
        body, entry = self._commits[commit][name], self._entry(name, commit)
        reply = Response(body, headers={"X-Repo-Commit": commit})
        reply.set_etag(entry["oid"])
        if "lfs" in entry:
            reply.headers["X-Linked-Etag"] = f'"{entry["lfs"]["oid"]}"'
        return reply.make_conditional(request, True, len(body))

    def _redirect(self, request, commit, name):
        entry, path = self._entry(name, commit), f"{commit}/{quote(name)}"
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{entry.get("lfs", entry)["oid"]}"'}
        if "lfs" not in entry:
            return Response("Moved", 307, headers | {"Location": f"/api/resolve-cache/{path}"})
        headers["Location"] = f"{self.store.url}/blobs/{path}?signature={self.signature}"
        return Response("Found", 302, headers | {"X-Linked-Size": entry["size"]})

    def __call__(self, environ, respond):
        return self._answer(Request(environ))(environ, respond)


@contextlib.contextmanager
def hub_server(monkeypatch, redirects=True):
    with serving(repository := Repository()) as server, serving(repository) as store:
        server.root, server.commit = "hf://datasets/lab/pets", repository.commit
        server.options, server.repository = {"endpoint": server.url, "token": False}, repository
        repository.store = store if redirects else None
        # The library fixes these on import. No request may go anywhere but to this server.
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        yield server


def serving_files(folder):
    def application(environ, respond):
        path = folder / environ["PATH_INFO"].encode("latin-1").decode().lstrip("/")
        return (send_file(path, environ) if path.is_file() else NotFound())(environ, respond)

    return serving(application)
