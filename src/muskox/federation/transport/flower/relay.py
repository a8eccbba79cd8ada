"""A site's end. Flower starts a process for each message, which is too short a life for a site.

So the ClientApp starts `join` once, and relays to it over a private socket. It never loads PyTorch,
and the site keeps its images and its model in memory.
"""

import json
import os
import secrets
import select
import shlex
import socket
import subprocess
import sys
import threading
import time
from contextlib import chdir, suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path

import psutil
from flwr.app import ConfigRecord, Context, Message

from muskox import files
from muskox.errors import MuskoxError, printable
from muskox.federation.transport.flower import content
from muskox.federation.transport.interface import PROTOCOL, Packet

_IDLE_SECONDS = 3600  # after which a site frees its memory. The next message starts it again


def relay(message: Message, context: Context) -> Message:
    request, about = content.unpack(message.content)
    reply, site = content.NOTHING, {}
    if about.get("notice"):
        print(printable(f"Coordinator: {about['notice']}"), file=sys.stderr)
    try:
        if about.get("protocol") != str(PROTOCOL):
            raise MuskoxError(f"The coordinator's muskox does not speak protocol {PROTOCOL}.")
        with suppress(EOFError, ConnectionError), _connect(context) as connection:
            found = json.loads(connection.recv_bytes())
            if request.header and about.get("session") == found["session"]:
                _send(connection, request)
                reply = _receive(connection)
            site = found  # unless it has ended, and has said why
    except (MuskoxError, OSError, ValueError) as error:  # Flower would send this to the coordinator
        print(printable(f"Error: {error}"), file=sys.stderr)
    return Message(content.pack(reply, **site), reply_to=message)


def _locate_socket(node: int) -> Path:
    return files.state_home().absolute() / "flower" / f"{node}.socket"


def _connect(context: Context) -> Connection:
    """A site that has refused, failed or finished is not started twice in one run of Flower's."""
    if (arguments := context.node_config.get("muskox")) is None:
        raise MuskoxError(
            "This node is no site. Start it with --node-config 'muskox=\"NAME --data FOLDER\"'."
        )
    path, run = _locate_socket(parent := os.getppid()), str(context.run_id)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    has_started = context.state.config_records.get("muskox", ConfigRecord()).get("run") == run
    context.state["muskox"] = ConfigRecord({"run": run})
    with chdir(path.parent):  # a socket's address may have only 100 characters
        with suppress(FileNotFoundError, *[ConnectionRefusedError] * (not has_started)):
            return Client(path.name)
        path.unlink(missing_ok=True)
        listener = socket.create_server(path.name, family=socket.AF_UNIX)
        connection = Client(path.name)
    with listener:
        join = ["federation", "join", *shlex.split(str(arguments)), "--flower", str(parent)]
        subprocess.Popen([sys.executable, "-P", "-m", "muskox", *join], stdin=listener.fileno())
    return connection


class RelayNode:
    """In `join`, whose standard input is the socket. It ends with Flower's `parent` process."""

    def __init__(self, site: str, parent: int) -> None:
        self._about = json.dumps({"site": site, "session": secrets.token_hex()}).encode()
        self._listener, self._path = socket.socket(fileno=os.dup(0)), _locate_socket(parent)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a child would keep the socket open
        self._connection: Connection | None = None
        threading.Thread(target=self._follow, args=[psutil.Process(parent)], daemon=True).start()

    def receive(self, patience: float, reply: Packet | None) -> Packet | None:
        self.reply(reply or content.NOTHING)
        while select.select([self._listener], [], [], _IDLE_SECONDS)[0]:
            self._connection = Connection(self._listener.accept()[0].detach())
            with suppress(EOFError, ConnectionError):
                self._connection.send_bytes(self._about)
                return _receive(self._connection)
        self._path.unlink(missing_ok=True)
        raise MuskoxError("No message has come for an hour. The next one starts this site again.")

    def reply(self, packet: Packet) -> None:
        if connection := self._connection:
            with suppress(ConnectionError), connection:
                _send(connection, packet)
        self._connection = None

    def close(self) -> None:
        """The ClientApp sees the process end."""

    def _follow(self, parent: psutil.Process) -> None:
        with suppress(psutil.Error):
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        self._path.unlink(missing_ok=True)
        os._exit(1)  # a site can stop at any moment


def _send(connection: Connection, packet: Packet) -> None:
    connection.send_bytes(packet.header)
    connection.send_bytes(packet.tensors)


def _receive(connection: Connection) -> Packet:
    return Packet(connection.recv_bytes(), connection.recv_bytes())
