"""A TCP relay on loopback, between a worker and the tests' own PostgreSQL."""

import contextlib
import socket
import threading


class Relay:
    """While `flowing` is clear it forwards nothing, and neither side sees the connection end."""

    def __init__(self, cluster):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._target, self._sockets = ("127.0.0.1", cluster.port), []
        self.url = cluster.url.replace(f":{cluster.port}/", f":{self._listener.getsockname()[1]}/")
        self.flowing = threading.Event()
        self.flowing.set()
        self._trap = None
        self.sprung = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def hang_up_at_commit(self, after, *, delivered):
        """Hangs up on the worker at the next COMMIT that follows the text `after`. The server's side stays open."""
        self.sprung.clear()
        self._trap = after.encode(), delivered

    def close(self):
        self.flowing.set()
        for end in (self._listener, *self._sockets):
            hang_up(end)
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                worker, _ = self._listener.accept()
                server = socket.create_connection(self._target)
                for end in (worker, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [worker, server]
                threading.Thread(target=self._requests, args=[worker, server], daemon=True).start()
                threading.Thread(target=self._answers, args=[server, worker], daemon=True).start()

    def _requests(self, worker, server):
        armed = False
        with contextlib.suppress(OSError):
            for data in self._received(worker):
                trap = self._trap
                armed = trap and (trap[0] in data or (armed and b"BEGIN" not in data))
                if armed and b"COMMIT\0" in data:
                    self._trap = None
                    hang_up(worker)
                    server.sendall(data if trap[1] else b"")
                    return self.sprung.set()
                server.sendall(data)
        hang_up(server)

    def _answers(self, server, worker):
        with contextlib.suppress(OSError):
            for data in self._received(server):
                worker.sendall(data)
        hang_up(worker)

    def _received(self, end):
        while (data := end.recv(65536), self.flowing.wait())[0]:
            yield data


def hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
