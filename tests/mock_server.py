"""Servers on this machine that note all that they are sent. One serves files as the Hub does."""

import hashlib
import http.server
import json
import select
import socket
import threading
import urllib.parse

COMMIT = "c0ffee" + "0" * 34


class MockServer(http.server.ThreadingHTTPServer):
    def __init__(self, tls=None, host="127.0.0.1"):
        super().__init__((host, 0), Handler)
        self.url = f"http://{host}:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
            self.url = f"https://localhost:{self.server_port}"
        #: Each as "GET /path".
        self.requests = []
        #: The answer for each path.
        self.pages = {}
        #: The requests that are to get status 429, once for each time that they are listed.
        self.busy = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up."""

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
    protocol_version = "HTTP/1.1"

    def answer(self):
        path = self.path.partition("?")[0]
        self.server.requests.append(f"{self.command} {path}")
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (request := f"{self.command} {path}") in self.server.busy:
            self.server.busy.remove(request)
            self.send_error(429)
            return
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


class Proxy(MockServer):
    """A company's proxy."""

    def __init__(self):
        super().__init__(host="127.0.0.3")
        self.RequestHandlerClass = Forwarder


class Forwarder(Handler):
    def answer(self):
        self.server.requests.append(f"{self.command} {self.path}")
        url = urllib.parse.urlsplit(self.path if "//" in self.path else f"//{self.path}")
        with socket.create_connection((url.hostname, url.port)) as far:
            if self.command == "CONNECT":
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                far.sendall(f"{self.command} {url.path} HTTP/1.0\r\n\r\n".encode())
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)
        self.close_connection = True

    do_CONNECT = do_GET = do_DELETE = answer


class Store(socket.socket):
    """Stands for a database, on a port or a Unix socket."""

    def __init__(self, address):
        super().__init__(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
        self.bind(address)
        self.listen()
        self.address = self.getsockname()

    def received(self):
        """What each connection since the last call has sent."""
        messages = []
        while select.select([self], [], [], 0)[0]:
            with self.accept()[0] as connection:
                messages.append(connection.recv(1 << 16))
        return messages
