"""A stand-in for the Hugging Face hub, with one model whose `main` a test can move."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "acme/model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history = []  # of main, oldest first
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def push(self):
        self.history.append(hashlib.sha1(b"%d" % len(self.history)).hexdigest())
        return self.history[-1]


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        history = self.server.history
        if self.path.startswith(f"/api/models/{MODEL}/commits/main"):
            blank = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
            status, commit, body = 200, history[-1], [blank | {"id": id} for id in reversed(history)]
        else:
            revision, _, name = self.path.removeprefix(f"/{MODEL}/resolve/").partition("/")
            commit = history[-1] if revision == "main" else revision  # any other is a pull request's
            status, body = 200 if name == "config.json" else 404, {"commit": commit}
        self.body = json.dumps(body).encode()
        self.send_response(status)
        for header in {"X-Repo-Commit": commit, "ETag": commit, "Content-Length": len(self.body)}.items():
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass
