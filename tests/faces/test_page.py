"""The household's page, in a real browser."""

import base64
import re
import threading
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect

from muskox.serving.http import uploads
from tests.support.faces_server import serving
from tests.support.faces_support import no_face, photo_of, portrait, saved, side_by_side, tint_model

PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True}
LAPTOP = {"viewport": {"width": 1280, "height": 800}}
HOSTILE = '<img src=x onerror="document.title=1">' + "W" * 80
DROP = """(zone, content) => {
    const dataTransfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(content), c => c.charCodeAt());
    dataTransfer.items.add(new File([bytes], "a.png"));
    zone.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""

expect.set_options(timeout=20_000)


class Household:
    """The page, and what people do on it."""

    def __init__(self, door, page):
        self.door, self.page, self.held = door, page, []

    def press(self, *names):
        for name in names:
            self.page.get_by_role("button", name=name, exact=True).first.click()

    def add(self, name, photos):
        self.page.fill("#name", name)
        self.page.set_input_files("#add [type=file]", photos)
        self.press("Add photos")

    def enrol(self, *names):
        for name in names:
            files = {str(n): photo_of(name, n).read_bytes() for n in range(3)}
            self.door.post("/register", data={"userid": name}, files=files)

    def ring(self, name, *numbers):
        return [self.door.names(photo_of(name, n).read_bytes())[0] for n in numbers]

    def hold(self, route):
        """Its next request waits, as on a slow network."""
        self.page.route(f"**/{route}", lambda request: self.held.append(request), times=1)

    def says(self, text):
        expect(self.page.locator("#status")).to_contain_text(text)
        assert not re.search(r"userid|request|field|bytes|API|enrol", self.page.inner_text("body"))
        assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    def lists(self, *rows):
        expect(self.page.locator("summary")).to_have_text(list(rows))


@pytest.fixture
def visit(browser):
    with ExitStack() as stack:

        def opened(*options, screen=PHONE, people=()):
            door = stack.enter_context(serving(tint_model(), *options))
            page = stack.enter_context(browser.new_page(**screen))
            page.on("request", lambda request: asked.add(request.url))
            page.on("pageerror", faults.append)
            origins.append(door.url)
            (home := Household(door, page)).enrol(*people)
            page.goto(door.url)
            return home, page

        asked, faults, origins = set(), [], ["data:"]
        yield opened
    assert faults == []
    assert all(url.startswith((*origins, "http://localhost:")) for url in asked)


def test_wrong_photos_and_names_are_asked_about_and_put_right_on_a_phone(visit):
    home, page = visit(people=["Bob"])
    ann = [photo_of("Ann", n) for n in range(3)]
    group = saved(side_by_side(*[portrait().reduce(2)] * 2), "group.png")
    home.add(HOSTILE, [*ann, photo_of("Bob", 3), saved(no_face(), "wall.png"), group])
    expect(page.locator("dialog")).to_contain_text("This photo looks like Bob.")
    home.press("No, add it to Bob")
    home.says(f"Added 1 photo to Bob. Added 3 photos to {HOSTILE}.")
    expect(page.locator("#uploads .quiet")).to_contain_text(["wall.png. No face", "shows 2 people"])
    assert page.title() == "The door"

    page.locator("summary").first.click()
    home.press("Rename")
    page.fill("#new-name", "unknown")
    page.keyboard.press("Enter")
    expect(page.locator("dialog")).to_contain_text("what a stranger is called")
    expect(page.locator("#new-name")).to_have_value("unknown")
    page.fill("#new-name", "Ann")
    page.keyboard.press("Enter")
    home.lists("Ann3 photos", "Bob4 photos")

    home.add("Ana", ann)
    expect(page.locator("dialog h2")).to_have_text("Are Ana and Ann the same person?")
    page.keyboard.press("Enter")  # it agrees to nothing
    expect(page.locator("#name")).to_have_value("Ana")
    home.press("Add photos", "Yes, merge into Ann")
    home.says("Nothing was added. 3 photos were already there.")

    page.get_by_label("Photo 1 of Ann").tap()
    home.press("Delete")
    home.lists("Ann2 photos", "Bob4 photos")
    page.reload()
    home.press("Undo")
    home.says("Undone: Deleted 1 photo of Ann.")
    page.locator("summary").first.click()
    expect(page.locator(".album img")).to_have_count(3)


def test_recent_faces_are_named_without_accidents_and_go_with_their_person(visit):
    home, page = visit(people=["Ann"])
    assert home.ring("stranger", 0) + home.ring("Bob", 0, 1, 2) == ["unknown"] * 4
    page.reload()
    page.get_by_role("button", name="Name").first.dblclick()
    page.keyboard.press("Enter")
    page.keyboard.type("Gus")
    page.keyboard.press("Enter")
    home.says("Added 1 photo to Gus. The door now knows 2 more recent faces. Gus has only 1 photo")
    home.lists("Ann3 photos", "Gus1 photo")
    expect(page.locator("#recent b")).to_have_text(["Gus"] * 3 + ["Unknown"])
    page.click("#undo")
    expect(page.locator("#recent b")).to_have_text(["Unknown"] * 4)
    home.press("Redo")

    page.locator("summary", has_text="Gus").click()
    home.hold("page/upload")
    home.add("gus", [photo_of("Bob", 3)])
    home.press("Remove Gus", "Remove for good")
    home.says("Removed Gus.")
    expect(page.locator("#uploads")).to_have_text("Cancelled. Nothing was added to gus.")
    expect(page.locator("#recent b")).to_have_text(["Unknown"])
    expect(page.locator("#change")).to_be_hidden()
    home.lists("Ann3 photos")

    page.uncheck("#keeping input")
    expect(page.locator("#none-recent")).to_have_text("Switched off.")
    home.ring("Ann", 0)
    page.reload()
    expect(page.locator("#none-recent")).to_have_text("Switched off.")


def test_slow_work_shows_and_loses_nothing_on_a_laptop(visit, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_BYTES", 100_000)
    home, page = visit(screen=LAPTOP, people=["Ann", "Bob"])
    home.hold("page/try")
    page.locator("#try").evaluate(DROP, base64.b64encode(photo_of("Ann", 5).read_bytes()).decode())
    expect(page.locator("#verdicts progress")).to_be_visible()
    with page.expect_event("requestfailed"):
        page.set_input_files("#try input", photo_of("Bob", 5))
    expect(page.locator("#verdicts")).to_have_text("Bob")
    page.set_input_files("#try input", Path(__file__).parents[1] / "data" / "sideways.heic")
    expect(page.locator("#tried img")).to_have_js_property("naturalWidth", 96)
    page.set_input_files("#try input", saved(portrait(), "large.bmp"))
    expect(page.locator("#verdicts")).to_contain_text("It is too large")

    page.set_input_files("#add [type=file]", photo_of("Ann", 3))
    home.press("Add photos")
    expect(page.locator("#missing")).to_have_text("Type the person's name.")
    home.hold("page/upload")
    page.keyboard.type("Ann")
    page.keyboard.press("Enter")
    expect(page.locator("#uploads")).to_contain_text("Ann: photo 1 of 1")
    page.fill("#name", "Cy")
    home.door.post("/delete", data={"userid": "Ann"})  # from another phone
    home.held[-1].continue_()
    expect(page.locator("#uploads")).to_contain_text("Ann has just been removed")
    expect(page.locator("#name")).to_have_value("Cy")
    assert home.door.client.get_registered_faces() == ["Bob"]

    wrong = {"image": photo_of("stranger", 0).read_bytes()}
    home.door.post("/register", data={"userid": "Bob"}, files=wrong)
    home.press("Try again")
    home.lists("Ann1 photo", "Bob1 to check4 photos")
    page.locator("summary", has_text="Bob").click()
    home.press("Check", "No, delete")
    home.says("Deleted 1 photo of Bob.")
    expect(page.locator("#recent li")).to_have_count(0)  # a photo that is tried is no visit


def test_the_page_shows_nothing_without_the_key(visit):
    home, page = visit("sésame", 0)
    files = {"image": photo_of("Ann", 0).read_bytes()}
    home.door.post("/register", data={"userid": "Ann", "api_key": "sésame"}, files=files)
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type("sesame")
    page.keyboard.press("Enter")
    expect(page.locator("#unlock #wrong")).to_have_text("That is not the password.")
    assert "Ann" not in page.content()
    page.keyboard.type("sésame ")
    page.keyboard.press("Enter")
    home.lists("Ann1 photo")
    expect(page.locator("#keeping")).to_be_hidden()


def test_another_sites_page_can_neither_post_to_it_nor_frame_it(visit):
    home, page = visit(people=["Ann"])
    door = home.door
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
        assert "Who the door knows" not in page.frames[1].content()
        page.goto("about:blank")
        other.shutdown()
    assert door.client.get_registered_faces() == ["Ann"]
