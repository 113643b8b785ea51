"""A stand-in for the Hugging Face hub on the loopback interface, which serves the folders under a root."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class HubServer(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # (method, last part of the path)
        self.commit = "c0ffee" + "0" * 34
        self.down = False
        self.sent_bytes = 0  # of files
        self.takes_ranges = True  # then it refuses a plain request for weights, as the hub has done
        self.damaged = False  # whether the last byte of each file arrives changed
        self.hang_ups = 0  # so many downloads end half way
        self.claimed_bytes = None  # the length that HEAD gives
        # A download of this file stops after nine tenths of it, sets `stalled`, and waits for `released`.
        self.stalling_file = None
        self.stalled, self.released = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        self.server.requests.append((self.command, parts[-1]))
        listing = parts[:2] == ["api", "models"]
        repository = self.server.root.joinpath(*(parts[2:4] if listing else parts[:2]))
        if self.server.down:
            self._reply(403, b"")
        elif not repository.is_dir():
            self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif listing:
            files = [path.relative_to(repository) for path in repository.rglob("*") if path.is_file()]
            siblings = [{"rfilename": str(file)} for file in files]
            self._reply(
                200,
                json.dumps(
                    {"id": "/".join(parts[2:4]), "sha": self.server.commit, "siblings": siblings}
                ).encode(),
            )
        else:
            self._send_file(repository.joinpath(*parts[4:]))

    do_HEAD = do_GET

    def _send_file(self, path):
        server, data = self.server, path.read_bytes()
        headers = {"X-Repo-Commit": server.commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if self.command == "HEAD":
            return self._reply(200, b"", headers | {"Content-Length": server.claimed_bytes or len(data)})
        asked = server.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if server.takes_ranges and not asked and path.suffix not in (".json", ".jinja"):
            return self._reply(400, b"")
        start, end = (int(asked[1]), min(int(asked[2]) + 1, len(data))) if asked else (0, len(data))
        if asked:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        if server.damaged:
            data = data[:-1] + bytes([data[-1] ^ 1])
        self._reply(206 if asked else 200, b"", headers | {"Content-Length": end - start})
        if server.hang_ups:
            server.hang_ups, end = server.hang_ups - 1, (start + end) // 2
        pause = len(data) * 9 // 10
        with suppress(ConnectionError):
            if path.name == server.stalling_file and start < pause < end:
                self._write(data[start:pause])
                server.stalled.set()
                server.released.wait()
                start = pause
            self._write(data[start:end])

    def _write(self, data):
        self.server.sent_bytes += len(data)
        self.wfile.write(data)

    def _reply(self, status, data, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass
