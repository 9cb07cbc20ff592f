"""Sets up the connections between an API and a worker's contexts."""

import socket


def detect_dead_peer(connection: socket.socket, seconds: float) -> None:
    """Makes the connection fail within about that time if the other machine vanishes, and sends without delay."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    pause = min(max(1, int(seconds / 4)), 3600)
    options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: pause, socket.TCP_KEEPINTVL: pause, socket.TCP_KEEPCNT: 3}
    for option, value in options.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
