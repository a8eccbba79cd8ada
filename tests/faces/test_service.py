import re
import shlex
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from configparser import ConfigParser
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import requests
from deepstack.core import DeepstackException, DeepstackFace
from PIL import Image

from benchmarks.door import service as benchmark
from muskox import MuskoxError, MuskoxWarning
from muskox.faces import enrolment
from muskox.faces.gallery import edits
from muskox.faces.gallery.folder import GalleryFolder
from muskox.faces.models.face_model import open_face_model
from muskox.faces.recognizer import Recognizer
from muskox.faces.web import page, service
from muskox.serving.http import server, sockets, uploads
from tests.support.common import snapshot
from tests.support.faces_server import Served, serving
from tests.support.faces_support import (
    FACE_CENTRE,
    OWN_FILES,
    TINTS,
    cache_detector_weights,
    command,
    encoded,
    no_face,
    portrait,
    saved,
    side_by_side,
    tiny_onnx,
)

ANN, BOB, STRANGER = (encoded(portrait(tint)) for tint in TINTS.values())
WALL = encoded(no_face())

pytestmark = pytest.mark.filterwarnings("ignore:There are too few people")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_onnx(tmp_path_factory)


@pytest.fixture
def start(model):
    with ExitStack() as stack:
        yield lambda *options: stack.enter_context(serving(model, *options))


@pytest.fixture
def door(start):
    return start()


def test_the_real_client_registers_lists_detects_and_recognizes(door):
    assert door.names(WALL) == door.client.get_registered_faces() == []
    assert door.names(ANN) == ["unknown"]
    assert door.client.register("Ann", ANN) == "face added"
    assert door.client.get_registered_faces() == ["Ann"]
    (known,), (stranger,), (found,) = (
        *map(door.client.recognize, (ANN, STRANGER)),
        door.client.detect(ANN),
    )
    assert (known["userid"], stranger["userid"], stranger["confidence"]) == ("Ann", "unknown", 0)
    assert 0.6 <= known["confidence"] <= 1
    box = [known[side] for side in ("x_min", "y_min", "x_max", "y_max")]
    assert {type(side) for side in box} == {int}
    assert box[0] < FACE_CENTRE[0] < box[2]
    assert box[1] < FACE_CENTRE[1] < box[3]
    assert known.keys() - found.keys() == {"userid"}
    assert door.post("/", files={"image": ANN})["predictions"] == [found]
    door.post("/delete", data={"userid": "ann"})
    assert door.names(ANN) == ["unknown"]
    assert b"Ann" not in b"".join(snapshot("gallery").values())


def test_registering_appends_and_takes_files_under_any_names(door):
    door.post("/register", data={"userid": "Ann"}, files={"a": ANN, "b": WALL})
    door.post("/register", data={"userid": "ann"}, files={"image0": BOB})
    assert door.names(ANN) == door.names(BOB) == ["Ann"]


def test_registering_without_strangers_warns_in_the_log(door):
    with pytest.warns(MuskoxWarning, match="only near-certain matches"):
        door.client.register("Ann", ANN)


def test_match_gives_six_tenths_or_more_only_to_a_match(door):
    same, other = (door.post("/match", files={"a": ANN, "b": b})["similarity"] for b in (ANN, BOB))
    assert 0 <= other < 0.6 < same <= 1


def test_min_confidence_raises_the_threshold_and_never_lowers_it(door):
    door.client.register("Ann", ANN)

    def name(photo, least):
        reply = door.post("/recognize", files={"image": photo}, data={"min_confidence": least})
        return reply["predictions"][0]["userid"]

    dimmer = encoded(portrait((1, 1, 0.99)))
    assert (name(dimmer, 0.6), name(dimmer, 1), name(STRANGER, 0)) == ("Ann", "unknown", "unknown")


@pytest.mark.parametrize("name", ["../../outside", "<script>", "Zoë 李", "a&b=c"])
def test_a_name_stays_text(door, name, tmp_path):
    door.client.register(name, ANN)
    assert door.names(ANN) == door.client.get_registered_faces() == [name]
    assert all(re.fullmatch(OWN_FILES, path.name) for path in snapshot(tmp_path))
    door.post("/delete", data={"userid": name})
    assert door.client.get_registered_faces() == []


def test_a_change_from_the_command_line_counts_at_once(door, model, capsys):
    assert door.names(ANN) == ["unknown"]
    command(capsys, "faces", "enroll", model, saved(portrait(), "ann.png"), "--name", "Ann")
    assert door.names(ANN) == ["Ann"]
    command(capsys, "faces", "remove", "Ann")
    assert door.names(ANN) == ["unknown"]


def test_bad_requests_get_a_reason_and_enrol_nobody(door):
    two, ann = encoded(side_by_side(portrait(), portrait())), {"userid": "Ann"}
    huge = encoded(Image.new("1", (8001, 8000)))
    for route, options, reason in [
        ("/recognize", {}, "field 'image'"),
        ("/recognize", {"files": {"image": b"text"}}, "not a picture"),
        ("/recognize", {"files": {"image": ANN[:5000]}}, "cannot be read"),
        ("/recognize", {"files": {"image": huge}}, "limit of 25,000,000"),
        ("/recognize", {"files": {"image": ANN}, "data": {"min_confidence": "nan"}}, "0 to 1"),
        ("/recognize", {"headers": {"Content-Type": "multipart/form-data"}}, "cannot be read"),
        ("/register", {"files": {"image": ANN}}, "'userid'"),
        ("/register", {"data": ann}, "no file"),
        ("/register", {"files": {"image": WALL}, "data": ann}, "no face"),
        ("/register", {"files": {"image": two}, "data": ann}, "2 faces"),
        ("/register", {"files": {"image": ANN}, "data": {"userid": "unknown"}}, "stranger"),
        ("/register", {"files": {str(n): b"x" for n in range(33)}, "data": ann}, "is 32"),
        ("/match", {"files": {"a": ANN}}, "has 1"),
        ("/match", {"files": {"a": ANN, "b": WALL}}, "show a face"),
    ]:
        assert reason in door.post(route, 400, **options)["error"]
    assert "/v1/vision/face/list" in door.post("/nothing", 404)["error"]
    assert door.client.get_registered_faces() == []


def test_a_damaged_gallery_lets_nobody_in_and_tells_the_caller_no_path(door, tmp_path, caplog):
    door.client.register("Ann", ANN)
    Path("gallery/gallery.safetensors").write_bytes(b"damaged")
    assert str(tmp_path) not in door.post("/recognize", 500, files={"image": ANN})["error"]
    assert "Restore it" in caplog.text


def test_every_route_needs_the_key(start):
    door = start("sésame")
    for route in ("", "/recognize", "/register", "/delete", "/list", "/match"):
        for data in ({}, {"api_key": "sesame"}):
            door.post(route, 401, data=data | {"userid": "Ann"}, files={"image": ANN})
    with pytest.raises(DeepstackException, match="401"):
        door.client.recognize(ANN)
    for route in service.API | page.ROUTES:
        assert requests.post(door.url + route).status_code == 401
    client = DeepstackFace("127.0.0.1", door.port, api_key="sésame")
    assert client.get_registered_faces() == []
    assert client.register("Ann", ANN) == "face added"
    door.post("/list", data={"api_key": " sésame "})


def test_without_a_key_only_its_own_page_can_call_it(door):
    door.post("/list", headers={"Origin": door.url})
    renamed = f"other.example:{door.port}"  # a name that its owner has pointed at loopback
    for headers in (
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": f"http://{renamed}", "Host": renamed},
    ):
        door.post("/list", 403, headers=headers)
        assert requests.post(f"{door.url}/page/state", headers=headers).status_code == 403


def test_an_address_that_others_can_reach_needs_a_key(monkeypatch, capsys):
    monkeypatch.setattr("socket.create_server", bind := mock.Mock())
    for host in ("0.0.0.0", "::", "192.0.2.1"):
        assert "API key" in command(capsys, "faces", "serve", "m", "--host", host, status=2).err
    assert "blank" in command(capsys, "faces", "serve", "m", "--api-key", " ", status=2).err
    bind.assert_not_called()
    sockets.listen("0.0.0.0", 0, has_key=True)
    assert bind.call_args.args == (("0.0.0.0", 0),)


def test_an_answer_is_not_held_back_for_an_acknowledgement():
    with (
        sockets.listen("127.0.0.1", 0, has_key=False) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as connection,
    ):
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_port_in_use_is_named(door):
    with pytest.raises(MuskoxError, match="another --port"):
        sockets.listen("127.0.0.1", door.port, has_key=False)


def test_an_upload_past_the_limit_is_refused_declared_or_not(door, monkeypatch):
    with door.unfinished(uploads.MAX_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(100)
    monkeypatch.setattr(uploads, "MAX_BYTES", 1000)
    request = requests.Request("POST", "http://127.0.0.1", files={"image": ANN}).prepare()
    headers = {"Content-Type": request.headers["Content-Type"]}
    reply = door.post("/recognize", 413, data=iter([request.body]), headers=headers)
    assert "limit of 1,000 bytes" in reply["error"]


def test_a_full_queue_refuses_and_stalled_uploads_lose_their_places(door, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_SECONDS", 2)
    door.post("/list")
    with ExitStack() as stack:
        stalled = [stack.enter_context(door.unfinished()) for _ in range(server.MAX_QUEUED)]
        time.sleep(0.2)
        assert "32 requests are waiting" in door.post("/list", 503)["error"]
        assert all(b" 408 " in connection.recv(100) for connection in stalled)
    door.post("/list")


def test_eight_clients_at_once_each_get_their_own_answer(door):
    door.client.register("Ann", ANN)
    door.client.register("Bob", BOB)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(door.names, [ANN, BOB, STRANGER, WALL] * 6))
    assert answers == [["Ann"], ["Bob"], ["unknown"], []] * 6


def test_the_command_serves_720p_frames_to_eight_clients_in_flat_memory(model):
    cache_detector_weights()
    figures = benchmark.measure(model, Path("gallery"), saved(portrait(), "ann.png"), None, 32)
    assert [row["errors"] for row in figures["latency"].values()] == [0, 0, 0]
    # A frame that stayed in memory would add 2.6 MiB, so 63 over these 24 requests.
    assert figures["mebibytes"][-1] - figures["mebibytes"][0] < 40
    assert max(figures["mebibytes"]) < 350


def test_health_needs_no_key_and_follows_the_gallery(start):
    door = start("key")
    assert requests.get(f"{door.url}/health").json() == {"success": True}
    Path("gallery").mkdir()
    Path("gallery/gallery.safetensors").write_bytes(b"damaged")
    assert requests.get(f"{door.url}/health").status_code == 503


def test_the_log_has_a_line_for_a_request_and_no_secret(start, caplog):
    caplog.set_level("INFO", server.__name__)
    door = start("sesame")
    door.post("/delete?api_key=sesame", data={"api_key": "sesame", "userid": "Ann"})
    door.post("/a%0Aforged", 404)
    first, second = caplog.messages
    assert re.fullmatch(r"127.0.0.1 POST /v1/vision/face/delete 200 \d+ ms", first)
    assert "\n" not in second


@pytest.mark.parametrize("by", ["the service", "another process"])
def test_the_door_does_not_wait_for_a_large_gallery_to_change(door, model, monkeypatch, capsys, by):
    door.client.register("Ann", ANN)
    monkeypatch.setattr("muskox.faces.recognizer._QUICK_BYTES", 0)
    bob = {"Bob": [saved(portrait(TINTS["Bob"]), "bob.png")]}
    found = enrolment.embed_people(open_face_model(model, 1), bob).faces
    reading, may_end, read = threading.Event(), threading.Event(), Recognizer._read
    monkeypatch.setattr(
        Recognizer, "_read", lambda self: reading.set() or (may_end.wait(30) and read(self))
    )
    with ThreadPoolExecutor(1) as pool:
        if by == "the service":
            pool.submit(door.client.register, "Bob", BOB)
        else:
            GalleryFolder(Path("gallery")).update(lambda old: edits.add(old, found))
        assert reading.wait(30)
        assert (door.names(ANN), door.names(BOB)) == (["Ann"], ["unknown"])
        may_end.set()
    assert any(door.names(BOB) == ["Bob"] for _ in range(50))
    command(capsys, "faces", "remove", "Ann")
    assert door.names(ANN) == ["unknown"]


def test_the_systemd_unit_starts_a_service_within_its_memory(model):
    unit = ConfigParser(interpolation=None)
    unit.read(Path(__file__).parents[2] / "deploy" / "muskox-door.service")
    _, *arguments = shlex.split(unit["Service"]["ExecStart"])
    arguments = [{"dlib": str(model), "0.0.0.0": "127.0.0.1"}.get(a, a) for a in arguments]
    line = [sys.executable, "-X", "importtime", "-m", "muskox", *arguments, "--port", "0"]
    largest = encoded(Image.new("RGBA", (4000, 3250), (9, 9, 9, 99)))
    with (
        Path("log").open("w") as log,
        subprocess.Popen(line, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            door = Served(int(process.stdout.readline().rpartition(":")[2]))
            assert (door.names(ANN), door.names(largest)) == (["unknown"], [])
            status = Path(f"/proc/{process.pid}/status").read_text()
        finally:
            process.terminate()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) < 350 * 1024
    assert "recognize 200" in Path("log").read_text()
    assert not re.search(r"\| +torch$", Path("log").read_text(), re.MULTILINE)
