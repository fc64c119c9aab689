"""A vLLM worker extension that fails inside the engine's own process, once for each file in a folder."""

import os
import socket
from pathlib import Path


class Extension:
    pass


for ticket in sorted(Path(os.environ["PORT_THIEF_TICKETS"]).iterdir())[:1]:
    ticket.unlink()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        socket.create_server(taken.getsockname())
