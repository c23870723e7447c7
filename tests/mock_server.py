"""A server on loopback that notes every request, and serves files as the Hub does."""

import hashlib
import http.server
import json
import threading

COMMIT = "c0ffee" + "0" * 34


class MockServer(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: Each as "GET /path".
        self.requests = []
        #: The answer for each path.
        self.pages = {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add_model(self, name, files):
        listing = [
            {"type": "file", "path": file, "size": len(content), "oid": etag(content)}
            for file, content in files.items()
        ]
        info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
        self.pages[f"/api/models/{name}"] = json.dumps(info).encode()
        for revision in ("main", COMMIT):
            self.pages[f"/api/models/{name}/revision/{revision}"] = json.dumps(info).encode()
            self.pages[f"/api/models/{name}/tree/{revision}"] = json.dumps(listing).encode()
            self.pages |= {f"/{name}/resolve/{revision}/{file}": content for file, content in files.items()}


def etag(content):
    return hashlib.sha256(content).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        path = self.path.partition("?")[0]
        self.server.requests.append(f"{self.command} {path}")
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        content = self.server.pages.get(path, b"")
        self.send_response(200 if path in self.server.pages else 404)
        if path not in self.server.pages:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{etag(content)}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass
