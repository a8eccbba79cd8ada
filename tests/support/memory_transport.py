"""A transport with a dict in place of the network, for a whole federation in one process."""

import secrets
import time
from contextlib import closing
from contextvars import Context
from pathlib import Path
from unittest.mock import patch

from muskox import events, plugin_loader
from muskox.config import recipes
from muskox.federation.audit import AuditLog
from muskox.federation.coordinator.serve import ServeOptions, check, coordinate
from muskox.federation.site.join import Site, SiteOptions
from muskox.federation.site.site_folder import SiteFolder
from muskox.federation.status import StatusBoard
from muskox.federation.transport.interface import Packet, Presence
from muskox.store.run_folder import RunFolder


class StillWaitingError(Exception):
    pass


class Network:
    """A `Link`. `meddle` sees each reply, and gives the one that arrives, if any does.

    The sites in `returning` join once the coordinator has nothing left to do but wait.
    """

    def __init__(self, stack):
        stack.enter_context(
            patch("os.fsync", lambda _: None)
        )  # it would take half of a test's time
        self._stack, self._requests, self._idle_since = stack, {}, 0.0
        self.invited, self.online, self.sent, self.replied = [], {}, [], []
        self.meddle = lambda site, request, reply: reply
        self.returning, self.silent_for = [], 1e3
        self.plugins = []  # those that the sites have named

    def join(self, *names, own=None, out=None, unmasked=True, **options):
        for name in names:
            self.leave(name)
            data, state = str(Path("sites", name).resolve()), SiteFolder.named(name)
            place = Path(out or f"at-{name}")
            site = Site(
                name,
                data,
                place,
                state,
                SiteOptions(settings=own or {}, unmasked=unmasked, **options),
            )
            site.session = secrets.token_hex(8)
            self.online[name] = self._stack.enter_context(closing(site))
            self.invited += [name] * (name not in self.invited)

    def leave(self, name):
        if site := self.online.pop(name, None):
            site.close()

    def leave_after(self, name, is_last):
        def meddle(site, request, reply):
            if site == name and is_last(request):
                self.leave(name)
            return reply

        self.meddle = meddle

    def serve(
        self, settings, quorum=None, deadline=60.0, data=None, patience=20, out="run", preset=None
    ):
        self._requests, self._patience, self._idle_since = {}, patience, time.monotonic()
        options = ServeOptions(quorum=quorum, deadline=deadline, data=data)
        folder, given = RunFolder(Path(out)), recipes.read(preset, settings)
        named = plugin_loader.list_plugins(given.settings)
        with events.shown(True), folder.locked(), plugin_loader.permit(named):
            check(folder, given.settings, options, self.invited)
            return coordinate(
                folder, given, options, self, AuditLog(Path()), StatusBoard(None)
            ).plain()

    def sites(self):
        sessions = {name: site.session for name, site in self.online.items()}
        return {name: Presence(sessions.get(name), self.silent_for) for name in self.invited}

    def send(self, headers, tensors, reply_limit):
        self._requests |= {site: Packet(header, tensors) for site, header in headers.items()}

    def receive(self, timeout):
        if not self._requests:
            while self.returning:
                self.join(self.returning.pop())
            if time.monotonic() - self._idle_since > self._patience:
                raise StillWaitingError
            time.sleep(0.01)
            return {}
        name, request = self._requests.popitem()  # so replies come in the opposite order
        # In a new context, since what the coordinator permits, no site does.
        reply = Context().run(self._answer, name, request)
        self.sent.append(request)
        self.replied.append(reply)
        if self.online[name].finished:
            self.leave(name)
        reply = reply and self.meddle(name, request, reply)
        self._idle_since = time.monotonic()
        return {name: reply} if reply else {}

    def _answer(self, name, request):
        with plugin_loader.permit(self.plugins):
            return self.online[name].answer(request)

    def offer(self, content):
        self.offered = content

    def notify(self, site, text):
        pass
