import pytest

from muskox.report.writer import write_report
from tests.support.report_runs import COLLAPSED, HOSTILE, evaluation, unmeasured, write_run


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    hostile = write_run(
        root / ("hostile" * 12),
        classes=HOSTILE,
        clients=len(HOSTILE),
        sites=HOSTILE,
        settings={"data.split": "folders"},
    )
    faces = [f"Person {index}" for index in range(105)]
    others = [
        write_run(root / "large", classes=faces, clients=500, rounds=60),
        write_run(root / "collapsed", evaluation(warnings=[COLLAPSED], eps=0.3), rounds=1),
        write_run(root / "plain", unmeasured()),
    ]
    write_report([hostile], root / "run.html")
    write_report([hostile, *others], root / "comparison.html")
    return root


@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize("name", ["run.html", "comparison.html"])
def test_the_page_fits_loads_nothing_and_runs_nothing(browser, pages, name, width):
    url, requests, complaints = (pages / name).as_uri(), [], []
    with browser.new_context(viewport={"width": width, "height": 800}) as context:
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        # The page's policy would stop a script or a fetch, and complain here.
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(url)
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        images = page.evaluate(
            """[...document.images].map(each => ({
                decoded: each.complete && each.naturalWidth > 0,
                alt: each.alt,
                height: each.height,
                scale: each.src.includes('image/svg') ? each.width / each.naturalWidth : 1,
            }))"""
        )
        assert len(images) >= 11
        assert all(image["decoded"] and image["alt"] and image["height"] for image in images)
        assert min(image["scale"] for image in images) > 0.9  # chart text of 12 px or more
        assert page.locator("script").count() == 0
        assert page.title().endswith("muskox")
        shown = page.inner_text("body")
        assert all(each in shown for each in HOSTILE)
    assert [each for each in requests if not each.startswith("data:")] == [url]
    assert complaints == []
