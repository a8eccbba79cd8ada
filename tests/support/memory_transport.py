"""A transport with a dict in place of the network, for a whole federation in one process."""

import time
from contextlib import closing
from contextvars import Context
from pathlib import Path

from muskox import events, plugin_loader
from muskox.config import recipes
from muskox.federation.audit import AuditLog
from muskox.federation.coordinator import hub
from muskox.federation.site.orders import Site, Stance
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
        self._stack, self._orders, self._idle_since = stack, {}, 0.0
        self.invited, self.online, self.sent, self.replied = [], {}, [], []
        self.meddle = lambda site, order, reply: reply
        self.returning, self.silent_for = [], 1e3
        self.plugins = []  # those that the sites have named

    def join(self, *names, own=None, out=None, **stance):
        for name in names:
            self.leave(name)
            data, home = str(Path("sites", name).resolve()), SiteFolder.named(name)
            place = Path(out or f"at-{name}")
            site = Site(name, data, place, home, Stance(own=own or {}, **stance))
            self.online[name] = self._stack.enter_context(closing(site))
            self.invited += [name] * (name not in self.invited)

    def leave(self, name):
        if site := self.online.pop(name, None):
            site.close()

    def leave_after(self, name, is_last):
        def meddle(site, order, reply):
            if site == name and is_last(order):
                self.leave(name)
            return reply

        self.meddle = meddle

    def serve(self, settings, quorum=None, deadline=60.0, data=None, patience=20, out="run"):
        self._orders, self._patience, self._idle_since = {}, patience, time.monotonic()
        rules = hub.Rules(quorum=quorum, deadline=deadline, data=data)
        folder, given = RunFolder(Path(out)), recipes.read(None, settings)
        named = plugin_loader.named_in(given.settings)
        with events.shown(True), folder.locked(), plugin_loader.permitting(named):
            hub.check(folder, given.settings, rules, self.invited)
            return hub.coordinate(
                folder, given, rules, self, AuditLog(Path()), StatusBoard(None)
            ).plain()

    def sites(self):
        sessions = {name: str(id(site)) for name, site in self.online.items()}
        return {name: Presence(sessions.get(name), self.silent_for) for name in self.invited}

    def send(self, headers, tensors, reply_limit):
        self._orders |= {site: Packet(header, tensors) for site, header in headers.items()}

    def receive(self, timeout):
        if not self._orders:
            while self.returning:
                self.join(self.returning.pop())
            if time.monotonic() - self._idle_since > self._patience:
                raise StillWaitingError
            time.sleep(0.01)
            return {}
        name, order = self._orders.popitem()  # so replies come in the opposite order
        reply = Context().run(
            self._answer, name, order
        )  # what the coordinator permits, no site does
        self.sent.append(order)
        self.replied.append(reply)
        if self.online[name].finished:
            self.leave(name)
        reply = reply and self.meddle(name, order, reply)
        self._idle_since = time.monotonic()
        return {name: reply} if reply else {}

    def _answer(self, name, order):
        with plugin_loader.permitting(self.plugins):
            return self.online[name].answer(order)

    def offer(self, terms):
        self.offered = terms

    def tell(self, site, text):
        pass
