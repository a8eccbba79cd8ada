"""The household's page, in a real browser."""

import base64
import threading
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image
from playwright.sync_api import expect

from muskox.faces.matching.matcher import Match
from muskox.faces.web import recent_faces
from muskox.faces.web.context import Context
from tests.support.common import snapshot
from tests.support.faces_server import serving
from tests.support.faces_support import TINTS, encoded, no_face, portrait, saved, tiny_onnx

pytestmark = pytest.mark.filterwarnings("ignore:There are too few people")
ANN, BOB, _ = (encoded(portrait(tint)) for tint in TINTS.values())
HOSTILE = '<img src=x onerror="document.title=1">' + "W" * 80
DROP = """(zone, content) => {
    const dataTransfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(content), c => c.charCodeAt());
    dataTransfer.items.add(new File([bytes], "a.png"));
    zone.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""

expect.set_options(timeout=20_000)


@pytest.fixture
def visit(browser, tmp_path_factory):
    with ExitStack() as stack:

        def opened(*options):
            door = stack.enter_context(serving(tiny_onnx(tmp_path_factory), *options))
            page = stack.enter_context(browser.new_page(viewport={"width": 360, "height": 740}))
            page.on("request", lambda request: asked.add(request.url.removeprefix("blob:")))
            page.on("pageerror", faults.append)
            page.on("dialog", lambda dialog: dialog.accept())
            origins.append(door.url)
            page.goto(door.url)
            return door, page

        asked, faults, origins = set(), [], ["data:"]
        yield opened
    assert faults == []
    assert all(url.startswith((*origins, "http://localhost:")) for url in asked)


def test_a_household_adds_tries_names_and_removes_on_a_phone(visit):
    door, page = visit()
    page.fill("#name", HOSTILE)
    page.set_input_files("#add input", [saved(portrait(), "a.png"), saved(no_face(), "wall.png")])
    expect(page.locator("#people b")).to_have_text([HOSTILE])
    expect(page.locator("#left-out")).to_contain_text("wall.png")

    page.locator("#try").evaluate(DROP, base64.b64encode(ANN).decode())
    expect(page.locator("#verdicts")).to_have_text(f"{HOSTILE}, 1.00")
    expect(page.locator("#tried span")).to_be_visible()

    assert door.names(BOB) == ["unknown"]
    expect(page.locator("#recent b")).to_have_text(["Unknown", HOSTILE])
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.title() == "The door"
    page.get_by_role("button", name="Name").click()
    page.fill("#new-name", "Bob")
    page.keyboard.press("Enter")
    expect(page.locator("#people b")).to_have_text([HOSTILE, "Bob"])
    assert door.names(BOB) == ["Bob"]

    page.get_by_role("button", name="Remove Bob").click()
    expect(page.locator("#people b")).to_have_text([HOSTILE])
    expect(page.locator("#recent b")).to_have_text([HOSTILE])
    assert {path.name for path in snapshot("gallery")} == {"gallery.safetensors", ".lock"}

    page.uncheck("#keeping input")
    expect(page.locator("#none-recent")).to_have_text("Switched off.")
    door.names(ANN)
    page.reload()
    expect(page.locator("#none-recent")).to_have_text("Switched off.")


def test_the_page_shows_nothing_without_the_key(visit):
    door, page = visit("sésame", 0)
    door.post("/register", data={"userid": "Ann", "api_key": "sésame"}, files={"image": ANN})
    page.fill("#key", "sesame")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_have_text("That is not the key.")
    assert "Ann" not in page.content()
    page.fill("#key", "sésame")
    page.keyboard.press("Enter")
    expect(page.locator("#people b")).to_have_text(["Ann"])
    expect(page.locator("#keeping")).to_be_hidden()


def test_another_sites_page_can_neither_post_to_it_nor_frame_it(visit):
    door, page = visit()
    door.client.register("Ann", ANN)
    Path("other").mkdir()
    Path("other/index.html").write_text(f'<iframe src="{door.url}"></iframe>')
    handler = partial(SimpleHTTPRequestHandler, directory=Path("other").resolve())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://localhost:{other.server_port}")
        with page.expect_response("**/delete") as reply:
            page.evaluate(
                """url => fetch(url, {method: "POST", mode: "no-cors",
                    body: new URLSearchParams({userid: "Ann"})}).catch(() => {})""",
                f"{door.url}/v1/vision/face/delete",
            )
        assert reply.value.status == 403
        assert "Who is enrolled" not in page.frames[1].content()
        page.goto("about:blank")
        other.shutdown()
    assert door.client.get_registered_faces() == ["Ann"]


def test_recent_faces_are_bounded_and_go_with_their_person(monkeypatch):
    kept, crop = recent_faces.RecentFaces(3), Image.new("RGB", (1, 1))
    kept.add(recent_faces.RecentFace(crop, Match(str(n), 1, True)) for n in range(5))
    assert [each.match.nearest for each in kept.newest_first()] == ["4", "3", "2"]
    context = Context(mock.Mock(**{"matcher.gallery.people.names": ["2", "3"]}), kept)
    context.prune_recent()
    assert [each.match.nearest for each in kept.newest_first()] == ["3", "2"]
    monkeypatch.setattr(recent_faces, "KEPT_SECONDS", -1)
    context.prune_recent()
    assert kept.newest_first() == []
