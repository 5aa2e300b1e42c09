"""A TCP proxy in front of a loopback server, which counts requests and injects faults.

`python -m tests.support.proxy PORT UPSTREAM_PORT DELAY` runs one in a process of its own.
"""

import fcntl
import os
import socket
import sys
import threading
import time
from contextlib import suppress

_BLOCK = 1 << 20


class Proxy:
    def __init__(self, upstream_port, port=0, delay=0.0):
        #: The first line of each request.
        self.requests = []
        #: Requests whose line holds one of these wait until it is taken out again.
        self.stalled = set()
        #: While true, each request's connection is closed unanswered.
        self.is_down = False
        #: If set, each new connection carries about this many bytes a second.
        self.rate = None
        self._upstream_port = upstream_port
        self._delay = delay
        self._is_closed = False
        self._listener = socket.create_server(("127.0.0.1", port), backlog=512)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def gets(self, part):
        return sum(line.startswith("GET") and part in line for line in list(self.requests))

    def serve(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._connect, args=(client,), daemon=True).start()

    def __enter__(self):
        threading.Thread(target=self.serve, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._is_closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _connect(self, client):
        with client, socket.create_connection(("127.0.0.1", self._upstream_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(
                target=_splice, args=(server, client, self.rate), daemon=True
            )
            replies.start()
            with suppress(OSError):
                self._forward_requests(client, server)
            _hang_up(client, server)
            replies.join()

    def _forward_requests(self, client, server):
        while data := client.recv(_BLOCK):
            if data.startswith((b"GET ", b"HEAD ")):
                line = data.partition(b"\r\n")[0].decode()
                self.requests.append(line)
                while any(part in line for part in list(self.stalled)) and not self._is_closed:
                    time.sleep(0.01)
                time.sleep(self._delay)
            if self.is_down or self._is_closed:
                return
            server.sendall(data)


def _splice(source, target, rate):
    """The kernel moves the bytes, so that the proxy takes little CPU from what is measured."""
    pipe_out, pipe_in = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(pipe_in, fcntl.F_SETPIPE_SZ, _BLOCK)
    with suppress(OSError):
        while count := os.splice(source.fileno(), pipe_in, rate // 20 if rate else _BLOCK):
            if rate:
                time.sleep(count / rate)
            while count:
                count -= os.splice(pipe_out, target.fileno(), count)
    os.close(pipe_out)
    os.close(pipe_in)
    _hang_up(source, target)


def _hang_up(*connections):
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    Proxy(int(sys.argv[2]), int(sys.argv[1]), float(sys.argv[3])).serve()
