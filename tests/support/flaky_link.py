"""A TCP relay to a test's own Redis or server, which can lose what passes through it."""

import selectors
import socket
import threading
from contextlib import suppress


class FlakyLink:
    def __init__(self, far_port, tls=None):
        self._far_port = far_port
        self._tls = tls
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._ends = set()
        self.replies_to_lose = 0  # Redis has acted, and the caller never hears of it
        self.wakeups_to_lose = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        _shut(*self._ends.copy())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self._listener.close()
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self._far_port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._ends.add(far)
            try:
                with self._tls.wrap_socket(near, server_side=True) if self._tls else near as caller:
                    self._relay(caller, far)
            finally:
                self._ends.discard(far)

    def _relay(self, near, far):
        with selectors.DefaultSelector() as selector:
            selector.register(near, selectors.EVENT_READ, far)
            selector.register(far, selectors.EVENT_READ, near)
            while True:
                for ready, _ in selector.select():
                    data = ready.fileobj.recv(2**16)
                    if not data or (ready.fileobj is far and self._loses(data)):
                        return
                    ready.data.sendall(data)

    def _loses(self, reply):
        if self.wakeups_to_lose > 0 and (b"haloq:wake" in reply or b"haloq.work" in reply):
            self.wakeups_to_lose -= 1
            return True
        if self.replies_to_lose > 0:
            self.replies_to_lose -= 1
            return True
        return False


def _shut(*ends):
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
