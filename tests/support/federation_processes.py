"""A federation of real processes on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from muskox.federation.enrolment.home import CoordinatorFolder
from tests.support.common import MUSKOX, flags

_PATIENCE_SECONDS = 300  # it only ends a test that has failed

WITH_FAULTS = (
    f"import runpy, sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); "
    "runpy.run_module('tests.support.federation_sites', run_name='__main__')"
)


def loopback_address():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return f"127.0.0.1:{spare.getsockname()[1]}"


def wait_until(condition, explain=lambda: "It never happened."):
    limit = time.monotonic() + _PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < limit, explain()
        time.sleep(0.05)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Command:
    def __init__(self, arguments, log):
        self._log, self.descendants = log, set()
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                list(map(str, arguments)),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
            )

    @property
    def output(self):
        return self._log.read_text()

    def children(self):
        """Also remembers them, to see later that none was left behind."""
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                found = psutil.Process(self.process.pid).children(recursive=True)
                self.descendants.update(found)
                return found
        return []

    def says(self, text, times=1):
        def said():
            self.children()
            ended = self.process.poll() is not None
            found = self.output.count(text) >= times
            assert found or not ended, f"It ended without saying {text!r}:\n{self.output}"
            return found

        wait_until(said, lambda: f"It never said {text!r}:\n{self.output}")

    def ends(self, status=0):
        wait_until(lambda: not self.children() and self.process.poll() is not None, self._stuck)
        assert self.process.returncode == status, self.output
        self._leaves_nothing()
        return self.output

    def kill(self):
        self.children()
        self.process.kill()
        self.process.wait()
        self._leaves_nothing()

    def _stuck(self):
        return f"It never ended:\n{self.output}"

    def _leaves_nothing(self):
        wait_until(lambda: all(map(is_gone, self.descendants)), lambda: self.descendants)


class Federation:
    """It lives in the working folder. A site's images are in sites/NAME, its run in at-NAME."""

    def __init__(self, *, existing=False):
        if not existing:
            CoordinatorFolder.create(Path("federation"), loopback_address())
        self.home = CoordinatorFolder.existing(Path("federation"))
        self._commands = []

    def invite(self, *sites):
        for site in sites:
            self.home.invite(site, None)

    def serve(self, settings, *options):
        return self._start(
            "serve", *MUSKOX, "federation", "serve", "--out", "run", *flags(settings), *options
        )

    def join(self, site, faults=None, *options):
        faulty = [sys.executable, "-c", WITH_FAULTS, json.dumps(faults)]
        program = faulty if faults else MUSKOX
        where = ["--data", f"sites/{site}", "--out", f"at-{site}", *options]
        return self._start(site, *program, "federation", "join", f"{site}.invitation", *where)

    def close(self):
        for command in self._commands:
            command.kill()

    def _start(self, name, *arguments):
        self._commands.append(
            Command(arguments, Path(f"{name}-{len(self._commands)}.log").resolve())
        )
        return self._commands[-1]
