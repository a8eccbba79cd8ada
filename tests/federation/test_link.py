"""The coordinator's port and real nodes, in this process, with proxies between them."""

import os
import socket
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psutil
import pytest
from cryptography import x509

from muskox import MuskoxError, events
from muskox.federation.enrolment import addresses, credentials, invitation
from muskox.federation.enrolment.coordinator_folder import CoordinatorFolder
from muskox.federation.transport.https import link, node, server, wire
from muskox.federation.transport.interface import PROTOCOL, Lost, Packet
from tests.support.common import snapshot
from tests.support.federation_processes import loopback_address, wait_until

HELLO = Packet(b"hello")


class Coordinator:
    def __init__(self, home, network):
        self.home, self.network = home, network

    def invite(self, site):
        invited = invitation.read(self.home.invite(site, None))
        self.network.receive(0)
        return invited

    def request(self, site, joined, packet=HELLO, reply_limit=2**10):
        """What the site's node receives."""
        with ThreadPoolExecutor(1) as pool:
            received = pool.submit(joined.receive, 30)
            wait_until(lambda: received.done() or self.session(site) == joined._session)
            self.network.send({site: packet.header}, packet.tensors, reply_limit)
            return received.result(60)

    def session(self, site):
        return self.network.sites()[site].session

    def outcome(self, site):
        return wait_until(lambda: self.network.receive(0.1).get(site))


@contextmanager
def coordinating(home):
    with server.open_link(home) as network:
        yield Coordinator(home, network)


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory):
    home = CoordinatorFolder.create(tmp_path_factory.mktemp("link") / "home", loopback_address())
    with coordinating(home) as started:
        yield started


@pytest.fixture
def join(monkeypatch):
    monkeypatch.setattr(node, "_RETRY_SECONDS", 0.02)
    with ExitStack() as stack:

        def start(invited, state="state"):
            Path(state).mkdir(exist_ok=True)
            return stack.enter_context(closing(node.Node(invited, Path(state))))

        yield start


@contextmanager
def relay(target, *, greet=lambda near: near, wrap=lambda far: far, passes=lambda data, up: True):
    """The address of a proxy on loopback. It cuts a connection where `passes` is false."""

    def copy(source, sink, up):
        with suppress(OSError):
            while (data := source.recv(2**16)) and passes(data, up):
                sink.sendall(data)
        for each in (source, sink):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def connect(accepted):
        with (
            suppress(OSError),
            accepted,
            greet(accepted) as near,
            wrap(socket.create_connection((target.host, target.port))) as far,
        ):
            (down := threading.Thread(target=copy, args=(far, near, False), daemon=True)).start()
            copy(near, far, True)
            down.join()

    def serve():
        with suppress(OSError):
            while True:
                threading.Thread(target=connect, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield addresses.address(f"127.0.0.1:{listener.getsockname()[1]}")
        listener.shutdown(socket.SHUT_RDWR)


def write_firm(host="127.0.0.1"):
    """A firm's CA, and a server's key and certificate from it."""
    key = credentials.new_key()
    firm = x509.Name.from_rfc4514_string("CN=A firm")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(credentials, "_NAME", firm)
        Path("ca.pem").write_text(credentials.issue_authority(key))
        Path("hub.pem").write_text(credentials.issue_server(key, host))
    return key


def shown_certificate(address):
    return x509.load_pem_x509_certificate(
        ssl.get_server_certificate((address.host, address.port)).encode()
    )


def test_a_packet_of_several_chunks_goes_there_and_back(coordinator, join):
    site = join(coordinator.invite("plain"))
    packet = Packet(b"{}" * 2**17, os.urandom(2 * wire.CHUNK + 1000))
    assert coordinator.request("plain", site, packet, 3 * wire.CHUNK) == packet
    site.reply(packet)
    assert coordinator.outcome("plain") == packet


def test_a_broken_transfer_goes_on_and_no_model_comes_twice(coordinator, join):
    invited, model = coordinator.invite("remote"), os.urandom(3 * wire.CHUNK)
    moved, cuts = {True: 0, False: 0}, {True: 1.1 * wire.CHUNK, False: wire.CHUNK}

    def passes(data, up):
        moved[up] += len(data)
        return moved[up] < cuts.get(up, float("inf")) or not cuts.pop(up)

    with relay(invited.address, passes=passes) as address:
        site = join(replace(invited, address=address))
        for packet in (Packet(b"score", model), HELLO, Packet(b"train", model)):
            assert coordinator.request("remote", site, packet, 4 * wire.CHUNK) == packet
            site.reply(reply := Packet(b"reply", model if packet is HELLO else b""))
            assert coordinator.outcome("remote") == reply
        site.close()
    assert not cuts
    assert max(moved.values()) < 1.1 * len(model)


def test_a_request_and_its_reply_take_one_round_trip(coordinator, join, monkeypatch):
    coordinator.request("brisk", site := join(coordinator.invite("brisk")))
    paths, stream = [], site._client.stream
    monkeypatch.setattr(
        site._client, "stream", lambda *a, **k: paths.append(a[1]) or stream(*a, **k)
    )
    with ThreadPoolExecutor(1) as pool:
        for reply in (HELLO, Packet(b"long", os.urandom(wire.CHUNK)), HELLO):
            received = pool.submit(site.receive, reply=reply)
            assert coordinator.outcome("brisk") == reply
            coordinator.network.send({"brisk": b"next"}, b"model", 2 * wire.CHUNK)
            assert received.result(60) == Packet(b"next", b"model")
    assert [each for each in paths if each != "/heartbeat"] == ["/poll", "/reply", "/poll", "/poll"]

    coordinator.network.send({"brisk": b"instead"}, b"", 0)
    assert site.receive(reply=Packet(b"late", bytes(wire.CHUNK - 4))) == Packet(b"instead")
    assert "brisk" not in coordinator.network.receive(0)


def test_an_upload_may_take_longer_than_the_timeout(coordinator, join, monkeypatch):
    invited, reply = coordinator.invite("slow"), Packet(b"reply", os.urandom(wire.CHUNK - 5))

    def passes(data, up):
        time.sleep(up * len(data) / wire.CHUNK)
        return True

    with relay(invited.address, passes=passes) as address:
        site = join(replace(invited, address=address))
        coordinator.request("slow", site, reply_limit=wire.CHUNK)
        monkeypatch.setattr(node, "_TIMEOUT_SECONDS", 0.3)
        monkeypatch.setattr(site, "_note_unreachable", pytest.fail)
        site.reply(reply)
        assert coordinator.outcome("slow") == reply
        site.close()


def test_a_new_request_takes_the_place_of_one_that_was_not_fetched(coordinator, join):
    site = join(coordinator.invite("dismissed"))
    coordinator.request("dismissed", site)
    for header in (b"stale", b"leave"):
        coordinator.network.send({"dismissed": header}, b"", 0)
    assert site.receive() == Packet(b"leave")


def test_a_busy_site_stays_online_by_its_heartbeats(coordinator, join, monkeypatch):
    monkeypatch.setattr(wire, "HEARTBEAT_SECONDS", 0.2)
    coordinator.request("busy", join(coordinator.invite("busy")))
    coordinator.network._sites["busy"].heard -= 3600
    wait_until(lambda: coordinator.session("busy"))


def test_the_last_reply_of_a_site_that_has_left_is_read(coordinator, join):
    coordinator.request("leaver", site := join(coordinator.invite("leaver")))
    site.reply(Packet(b"last words"))
    site.close()
    assert coordinator.session("leaver") is None
    assert coordinator.outcome("leaver") == Packet(b"last words")


def test_a_restarted_site_is_let_in_at_once_and_the_old_process_is_told(coordinator, join):
    invited = coordinator.invite("twice")
    old, new = join(invited), join(invited)
    coordinator.request("twice", old)
    new._retry(lambda: new._post("/heartbeat"))
    assert coordinator.outcome("twice") == Lost()
    assert coordinator.request("twice", new, Packet(b"again")) == Packet(b"again")
    with pytest.raises(MuskoxError, match="Another process has joined as twice"):
        old.reply(Packet(b"stale"))


def test_half_a_reply_holds_nobody_up(coordinator, join):
    coordinator.request("halting", site := join(coordinator.invite("halting")))
    site._post("/reply", wire.Part(request=site._request, header=10), b"half")
    assert "halting" not in coordinator.network.receive(0)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(site.receive)
        assert coordinator.outcome("halting") == Lost()
        coordinator.network.send({"halting": b"again"}, b"", 2**10)
        assert received.result(60) == Packet(b"again")


def test_a_site_cannot_answer_for_another_or_send_more_than_it_announced(coordinator, join):
    other, nosy = join(coordinator.invite("other")), join(coordinator.invite("nosy"))
    coordinator.request("other", other)
    coordinator.request("nosy", nosy)
    for part in (
        wire.Part(request=other._request, header=4),
        wire.Part(request=nosy._request, header=3),
        wire.Part(request=nosy._request, header=9, at=5),
    ):
        assert nosy._post("/reply", part, b"four") is None
    assert not coordinator.network.receive(0).keys() & {"other", "nosy"}


@pytest.mark.parametrize("size", [2**10, 2 * wire.CHUNK])
def test_a_reply_over_the_limit_is_refused(coordinator, join, size):
    coordinator.request(name := f"large{size}", site := join(coordinator.invite(name)))
    site.reply(Packet(b"reply", os.urandom(size)))
    assert "larger than the 1,024 bytes" in coordinator.outcome(name).reason


def test_a_request_over_the_limit_is_refused(coordinator, join, monkeypatch):
    monkeypatch.setattr(wire, "LARGEST_REQUEST", 100)
    with pytest.raises(MuskoxError, match="that a request may have"):
        coordinator.request("small", join(coordinator.invite("small")), Packet(b"{}", bytes(99)))


def test_a_site_that_asks_too_often_is_made_to_wait(coordinator, join):
    coordinator.request("eager", site := join(coordinator.invite("eager")))
    asked = coordinator.network._sites["eager"].asked
    asked.extend([time.monotonic() + 3600] * link.MOST_PER_SECOND)
    with pytest.raises(node._RetryError):
        site._post("/heartbeat")
    asked.clear()
    assert site._post("/heartbeat") == b""


def test_one_port_is_open_with_tls_and_to_invited_sites_alone():
    def listening():
        sockets = psutil.Process().net_connections("all")
        return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}

    home, before = CoordinatorFolder.create(Path("home"), loopback_address()), listening()
    trusted = ssl.create_default_context(cafile=home.certificate)  # as a reverse proxy would
    trusted.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with server.open_link(home) as network, httpx.Client(verify=trusted) as stranger:
        assert listening() - before == {("127.0.0.1", home.address.port)}
        for route in network.app.routes:
            for headers in ({}, {"authorization": "Muskox e30="}, {"authorization": "?"}):
                answer = stranger.post(f"https://{home.address}{route.path}", headers=headers)
                assert answer.status_code == wire.NOT_INVITED
        with pytest.raises(httpx.TransportError):
            stranger.post(f"http://{home.address}/poll")
        with pytest.raises(MuskoxError, match=r"Cannot listen on 127.*Stop the other `serve`"):
            server.open_link(home).__enter__()


def test_an_invitation_works_once_for_a_key_that_the_site_makes(coordinator, join):
    invited = coordinator.invite("once")
    coordinator.network.offer(b"the run")
    assert join(invited, "laptop").offer(5) == b"the run"  # a dry run does not use it up
    assert coordinator.request("once", site := join(invited)) == HELLO
    with pytest.raises(MuskoxError, match="was used with another key than the one in laptop"):
        join(invited, "laptop").receive()
    assert coordinator.session("once") == site._session
    (key,) = Path("state").glob("link-*.pem")
    assert key.stat().st_mode & 0o777 == 0o600
    kept = b"".join([*snapshot(coordinator.home.path).values()]).decode()
    assert invited.token not in kept
    assert key.read_text().splitlines()[1] not in kept + Path("once.invitation").read_text()


def test_an_invitation_expires_unless_it_is_used(coordinator, join, monkeypatch):
    used, unused = coordinator.invite("prompt"), coordinator.invite("tardy")
    coordinator.request("prompt", site := join(used))
    later = time.time() + timedelta(days=14, minutes=1).total_seconds()
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(MuskoxError, match="The invitation of tardy expired on"):
        join(replace(unused, expires=datetime.now(UTC))).receive()
    site.reply(HELLO)
    assert coordinator.outcome("prompt") == HELLO


def test_a_guessed_token_or_a_public_key_is_not_enough(coordinator, join, monkeypatch):
    invited = coordinator.invite("genuine")
    with pytest.raises(MuskoxError, match="revoked the invitation"):
        join(replace(invited, token="guess")).receive()
    coordinator.request("genuine", site := join(invited))
    impostor, public = join(invited), credentials.public_text(site._key)
    impostor._key = credentials.new_key()
    monkeypatch.setattr(credentials, "public_text", lambda _: public)
    assert impostor.receive(0.2) is None
    assert coordinator.session("genuine") == site._session


def test_an_invitation_stays_void_when_its_name_is_invited_again(coordinator, join):
    coordinator.request("again", old := join(coordinator.invite("again")))
    coordinator.home.revoke("again")
    Path("again.invitation").unlink()
    new = join(coordinator.invite("again"))
    with pytest.raises(MuskoxError, match="revoked the invitation of again"):
        old.receive()
    assert coordinator.request("again", new) == HELLO
    assert credentials.public_text(old._key) != credentials.public_text(new._key)


def test_a_list_of_sites_that_cannot_be_read_revokes_nobody(coordinator, join, monkeypatch):
    site = join(coordinator.invite("patient"))
    monkeypatch.setattr("muskox.federation.enrolment.coordinator_folder._SITES", "missing.json")
    assert site.receive(0.1) is None


def test_another_protocol_is_named_on_both_sides(coordinator, join, monkeypatch, capsys):
    monkeypatch.setattr(node, "PROTOCOL", 2)
    with pytest.raises(MuskoxError, match=f"speaks protocol {PROTOCOL}, and this site's muskox"):
        join(coordinator.invite("old")).receive()
    with events.shown(True):
        while not coordinator.network._news.empty():
            coordinator.network.receive(0)
    assert "Turned old away: it speaks protocol 2" in capsys.readouterr().err
    assert coordinator.session("old") is None


def test_a_site_refuses_another_coordinator(coordinator, join):
    other = credentials.issue_authority(credentials.new_key())
    with pytest.raises(MuskoxError, match="has not shown that it is the coordinator"):
        join(replace(coordinator.invite("misled"), certificate=other)).receive()


def test_the_certificate_has_real_dates_and_is_renewed_while_it_serves(join, monkeypatch):
    monkeypatch.setattr(server, "RENEWAL_SECONDS", 0)
    monkeypatch.setattr(credentials, "SERVER_DAYS", -1)
    with coordinating(CoordinatorFolder.create(Path("home"), loopback_address())) as started:
        invited = started.invite("east")
        with pytest.raises(MuskoxError, match=r"has expired.*clock"):
            join(invited).receive()
        monkeypatch.setattr(credentials, "SERVER_DAYS", 90)
        now = datetime.now(UTC)
        wait_until(lambda: shown_certificate(invited.address).not_valid_after_utc > now, pause=0.2)
        assert (shown_certificate(invited.address).not_valid_after_utc - now).days in {89, 90}
        assert started.request("east", join(invited)) == HELLO


@pytest.mark.parametrize("host", ["127.0.0.1", "other.invalid"])
def test_a_firms_certificate_must_name_the_address(join, host):
    write_firm(host)
    home = CoordinatorFolder.create(
        Path("home"), loopback_address(), certificate="hub.pem", ca="ca.pem"
    )
    with coordinating(CoordinatorFolder.existing(home.path)) as started:
        site = join(started.invite("east"))
        assert shown_certificate(home.address).issuer.rfc4514_string() == "CN=A firm"
        if host == "127.0.0.1":
            assert started.request("east", site) == HELLO
        else:
            with pytest.raises(MuskoxError, match="mismatch"):
                site.receive()


def test_a_certificate_from_a_public_ca_is_checked_by_the_systems(join, monkeypatch):
    write_firm()
    home = CoordinatorFolder.create(Path("home"), loopback_address(), certificate="hub.pem")
    with coordinating(home) as started:
        with pytest.raises(MuskoxError, match="give --ca"):
            join(invited := started.invite("east")).receive()
        monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
        assert started.request("east", join(invited)) == HELLO


def test_a_site_goes_through_its_proxy_to_port_443(join, monkeypatch):
    asked = []

    def greet(near):
        asked.append(near.recv(2**12))
        near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        return near

    home = CoordinatorFolder.create(Path("home"), "https://hub.invalid", loopback_address())
    with coordinating(home) as started, relay(home.listen, greet=greet) as proxy:
        monkeypatch.setenv("https_proxy", f"me:secret@{proxy}")
        site = join(started.invite("east"))
        assert started.request("east", site) == HELLO
        site.close()
    assert asked[0].startswith(b"CONNECT hub.invalid:443 ")
    assert b"Proxy-Authorization: Basic bWU6c2VjcmV0" in asked[0]


def test_a_socks_proxy_names_what_to_install(join, monkeypatch):
    home = CoordinatorFolder.create(Path("home"), "https://hub.invalid", loopback_address())
    monkeypatch.delenv("https_proxy", raising=False)
    monkeypatch.delenv("HTTPS_PROXY", raising=False)
    monkeypatch.setenv("all_proxy", f"socks5://{home.listen}")
    monkeypatch.setitem(sys.modules, "socksio", None)
    with pytest.raises(MuskoxError, match="pip install socksio"):
        join(invitation.read(home.invite("east", None)))


@pytest.mark.parametrize("status", [302, 403, 413, 502])
def test_a_proxys_own_answer_is_not_taken_for_the_coordinators(coordinator, join, capsys, status):
    write_firm()
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("hub.pem")

    def greet(near):
        with tls.wrap_socket(near, server_side=True) as opened:
            opened.recv(2**14)
            opened.sendall(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % status)
        raise OSError

    invited = replace(coordinator.invite(f"site{status}"), ca=credentials.read_ca("ca.pem"))
    with relay(invited.address, greet=greet) as address, events.shown(True):
        site = join(replace(invited, address=address))
        if status == 413:
            with pytest.raises(MuskoxError, match="Have it allow requests of 4 MiB"):
                site.receive()
        else:
            assert site.receive(0) is None
            assert f"another server answered {status}" in capsys.readouterr().err
