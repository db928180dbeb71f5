"""Servers of the tests' own, on loopback."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Server(ThreadingHTTPServer):
    """`answer(request)` gives a status, a body and perhaps headers, or None to hang up."""

    request_queue_size = 64

    def __init__(self, answer, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.answer, self.requests = answer, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)


class _Handler(BaseHTTPRequestHandler):
    def reply(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append(self)
        if answer := self.server.answer(self):
            status, body, headers = (*answer, {})[:3]
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Content-Length": len(content), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_POST = do_HEAD = reply

    def log_message(self, *_):
        pass


def hub_with(name, files):
    """As much of Hugging Face's hub as `load_dataset` asks, for one data set."""
    commit = "1" * 40
    entries = {
        p: {"type": "file", "path": p, "size": len(c), "oid": commit} for p, c in files.items()
    }
    folders = {p.rpartition("/")[0] for p in files} - {""}
    entries |= {p: {"type": "directory", "path": p, "oid": commit} for p in folders}

    def answer(request):
        url = urlsplit(request.path)
        before, found, rest = unquote(url.path).partition(name)
        _, verb, _, path = [*rest.split("/", 3), "", "", ""][:4]
        if found and before == "/api/datasets/":
            if verb == "tree":
                deep = "recursive=true" in url.query.lower()
                inside = [p for p in entries if p.startswith(f"{path}/".lstrip("/"))]
                return 200, [entries[p] for p in inside if deep or p.rpartition("/")[0] == path]
            if verb == "paths-info":
                asked = parse_qs(request.body.decode())["paths"]
                return 200, [entries[p] for p in asked if p in entries]
            return 200, {"id": name, "sha": commit, "siblings": [{"rfilename": p} for p in files]}
        if found and path in files:
            tag = hashlib.sha1(files[path]).hexdigest()
            return 200, files[path], {"ETag": tag, "X-Repo-Commit": commit}
        return 404, b"", {"X-Error-Code": "EntryNotFound" if found else "RepoNotFound"}

    return Server(answer)
