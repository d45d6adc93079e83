"""The echo server on Streamable HTTP, without sessions. Its argument is the port."""

import select
import socket
import sys

from httptools import HttpRequestParser

from benchmarks.echo.stdio import Echo

_OK = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
_ACCEPTED = b"HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n"
_NOT_ALLOWED = b"HTTP/1.1 405 Method Not Allowed\r\nAllow: POST\r\nContent-Length: 0\r\n\r\n"


class Connection:
    def __init__(self, sock: socket.socket, echo: Echo) -> None:
        self.sock, self._echo = sock, echo
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self.parser = HttpRequestParser(self)

    def on_message_complete(self) -> None:
        if not self._body:
            self.sock.sendall(_NOT_ALLOWED)
            return
        reply = self._echo.answer(b"".join(self._body))
        self._body.clear()
        self.sock.sendall(_OK % (len(reply), reply) if reply else _ACCEPTED)


def serve(port: int) -> None:
    listener, poller = socket.create_server(("127.0.0.1", port), backlog=1024), select.epoll()
    poller.register(listener, select.EPOLLIN)
    echo = Echo()
    connections: dict[int, Connection] = {}
    print("ready", flush=True)
    while True:
        for fd, _ in poller.poll():
            if connection := connections.get(fd):
                try:
                    data = connection.sock.recv(65536)
                except ConnectionError:
                    data = b""
                if data:
                    connection.parser.feed_data(data)
                else:
                    connections.pop(fd).sock.close()
            else:
                sock = listener.accept()[0]
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connections[sock.fileno()] = Connection(sock, echo)
                poller.register(sock, select.EPOLLIN)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
