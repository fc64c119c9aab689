"""A plugin that vLLM runs in each of its processes: torch's store listens only where it is addressed.

Told to serve 127.0.0.1, torch still listens on every address, and its store asks for no key.
"""

import importlib
import socket
from typing import Any

NAME = "stokehold_loopback"  # of its entry point


def register() -> None:
    from torch.distributed import TCPStore

    def store(**arguments: Any) -> TCPStore:
        if arguments["is_master"] and arguments["host_name"] == "127.0.0.1":
            arguments["master_listen_fd"] = socket.create_server(("127.0.0.1", arguments["port"])).detach()
        return TCPStore(**arguments)

    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    rendezvous.TCPStore = store
