import gc
import itertools
import os
import shutil
import signal
import sys
from contextlib import ExitStack

# As the command does, and before PyTorch loads.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
if "PYTEST_XDIST_WORKER" in os.environ:  # each core has a worker already
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# Flower reads these as it is imported.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

import muskox
from muskox import machine
from tests.support.common import TINY, blobs

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever modules are loaded, so a test's examples would
# depend on the tests that ran before it in its process.
providers._get_local_constants = Constants

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Each full pass of the collector would walk the millions of objects that imports have made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # no test cuts the power
    monkeypatch.setenv("MUSKOX_DATA", str(tmp_path / "data-home"))
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flwr-home"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    before = set(sys.modules)
    yield
    # The next test may write another plug-in of the same name.
    for name in sys.modules.keys() - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__spec__", None)):
            del sys.modules[name]


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Trains a tiny run. The report is left out, since it takes longer than the training."""
    monkeypatch.setattr("muskox.report.writer.write_report", lambda *_, **__: None)
    numbers = itertools.count()

    def run(changes=None, recipe=None, **arguments):
        arguments.setdefault("data", blobs())
        arguments.setdefault("out", tmp_path / f"run-{next(numbers)}")
        arguments.setdefault("progress", False)
        return muskox.train(recipe, settings=TINY | (changes or {}), **arguments)

    return run


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A folder for each repository stands in for huggingface.co."""
    from tests.support.hub import serve_folder

    serve_folder(monkeypatch, tmp_path / "hub")
    return tmp_path / "hub"


@pytest.fixture
def photo_models(monkeypatch, hub):
    from tests.support.hub import publish_photo_models

    publish_photo_models(monkeypatch, hub)
    return hub


@pytest.fixture
def network(monkeypatch):
    """A federation in this process, with its sites' images in sites/."""
    # Imported here, so that the GPU's tests run without the federation extra.
    from tests.support.federation_sites import write_sites
    from tests.support.memory_transport import Network

    monkeypatch.setattr("muskox.report.writer.write_report", lambda *_, **__: None)
    write_sites("sites")
    with machine.threads(1), ExitStack() as stack:
        yield Network(stack)


@pytest.fixture
def four(network):
    """With each class at two sites."""
    from tests.support.common import write_folder

    write_folder("sites/south", ("ant", "cat"), seed=9)
    network.join("east", "north", "south", "west", unmasked=False)
    return network


QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if (chromium := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser
        browser.close()
