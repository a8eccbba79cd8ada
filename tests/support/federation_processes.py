"""A federation of real processes on loopback."""

import multiprocessing
import os
import random
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch

from muskox.cli.main import main
from muskox.federation.coordinator import site_pool
from muskox.federation.enrolment.coordinator_folder import CoordinatorFolder
from muskox.federation.transport.https import link
from tests.support.common import MUSKOX, flags
from tests.support.federation_sites import inject_faults

_PATIENCE_SECONDS = 300  # it only ends a test that has failed

# Imports are most of a command's time, so each is forked from one process that has done them.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "muskox.cli.main",
        "muskox.federation.coordinator.serve",
        "muskox.federation.site.dry_run",
        "opacus",
        "pyautoattack",
        "torch._dynamo",
        "pytest",
    ]
)


def loopback_address():
    """Its port is below those that the system hands out, and in this xdist worker's own range."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    while True:
        port = 20_000 + 200 * (worker % 60) + random.SystemRandom().randrange(200)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"


def wait_until(condition, explain=lambda: "It never happened.", pause=0.02):
    limit = time.monotonic() + _PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < limit, explain()
        time.sleep(pause)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def skip_an_hour(*modules):
    """For the clocks of those modules, in the coordinator's process."""
    for module in modules:
        Path(f"hour-{module.__name__}-{time.monotonic_ns()}").touch()


def _follow_skips(module):
    def monotonic():
        return time.monotonic() + 3600 * len([*Path().glob(f"hour-{module.__name__}-*")])

    module.time = SimpleNamespace(monotonic=monotonic)


def _run_command(arguments, log, environment, faults, is_fresh):
    os.environ.clear()
    os.environ.update(environment, OMP_NUM_THREADS="1", PYTHONUNBUFFERED="1")
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    if is_fresh:
        os.execv(MUSKOX[0], [*MUSKOX, *arguments])
    torch.set_num_threads(1)
    inject_faults(faults or {})
    for module in (site_pool, link):
        _follow_skips(module)
    sys.argv = ["muskox", *arguments]
    main()


class Command:
    def __init__(self, arguments, log, faults=None, *, is_fresh=False):
        """`muskox` in a process of its own. A fresh one is a new interpreter."""
        self._log, self.descendants = log, set()
        log.touch()
        given = [*map(str, arguments)], log, dict(os.environ), faults, is_fresh
        self.process = PROCESSES.Process(target=_run_command, args=given)
        self.process.start()

    @property
    def output(self):
        return self._log.read_text()

    def children(self):
        """Also remembers them, to see later that none was left behind."""
        with suppress(psutil.NoSuchProcess):
            if self.process.is_alive():
                found = psutil.Process(self.process.pid).children(recursive=True)
                self.descendants.update(found)
                return found
        return []

    def says(self, text, times=1):
        def said():
            self.children()
            ended = not self.process.is_alive()
            found = self.output.count(text) >= times
            assert found or not ended, f"It ended without saying {text!r}:\n{self.output}"
            return found

        wait_until(said, lambda: f"It never said {text!r}:\n{self.output}", 0.25)

    def ends(self, status=0):
        wait_until(lambda: not self.children() and not self.process.is_alive(), self._stuck, 0.25)
        assert self.process.exitcode == status, self.output
        self._leaves_nothing()
        return self.output

    def kill(self):
        self.children()
        self.process.kill()
        self.process.join()
        self._leaves_nothing()

    def _stuck(self):
        return f"It never ended:\n{self.output}"

    def _leaves_nothing(self):
        wait_until(lambda: all(map(is_gone, self.descendants)), lambda: self.descendants)


class Federation:
    """It lives in the working folder. A site's images are in sites/NAME, its run in at-NAME."""

    def __init__(self, *, existing=False, is_fresh=False):
        if not existing:
            CoordinatorFolder.create(Path("federation"), loopback_address())
        self.home = CoordinatorFolder.existing(Path("federation"))
        self._commands, self._is_fresh = [], is_fresh

    def invite(self, *sites):
        for site in sites:
            self.home.invite(site, None)

    def serve(self, settings, *options):
        return self._start("serve", None, "serve", "--out", "run", *flags(settings), *options)

    def join(self, site, faults=None, *options, unmasked=True):
        where = [
            "--data",
            f"sites/{site}",
            "--out",
            f"at-{site}",
            *options,
            *["--unmasked"] * unmasked,
        ]
        return self._start(site, faults, "join", f"{site}.invitation", *where)

    def close(self):
        for command in self._commands:
            command.kill()

    def _start(self, name, faults, *arguments):
        log = Path(f"{name}-{len(self._commands)}.log").resolve()
        command = Command(["federation", *arguments], log, faults, is_fresh=self._is_fresh)
        self._commands.append(command)
        return command
