"""The face service on loopback, in this process."""

import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import requests
from deepstack.core import DeepstackFace

from muskox.faces.gallery.folder import GalleryFolder
from muskox.faces.recognizer import Recognizer
from muskox.faces.web import service
from muskox.serving.http import sockets


class Served:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self.port, self.client = port, DeepstackFace("127.0.0.1", port, timeout=60)

    def post(self, route, status=200, **options):
        reply = requests.post(f"{self.url}/v1/vision/face{route}", **options)
        assert (reply.status_code, reply.json()["success"]) == (status, status == 200), reply.text
        return reply.json()

    def names(self, photo):
        return [face["userid"] for face in self.client.recognize(photo)]

    def unfinished(self, length=100):
        """A connection that has sent only the head of its request."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        head = f"POST /v1/vision/face/list HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n"
        connection.sendall(f"{head}Content-Type: multipart/form-data; boundary=b\r\n\r\n".encode())
        return connection


@contextmanager
def serving(model, api_key=None, recent=8):
    with sockets.listen("127.0.0.1", 0, has_key=False) as listener:
        server = service.build(
            Recognizer(model, GalleryFolder(Path.cwd() / "gallery")), api_key, recent
        )
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Served(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()
