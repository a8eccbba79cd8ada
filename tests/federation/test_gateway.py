"""The coordinator's port, with a real SuperLink behind it and real nodes in this process."""

import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from muskox import MuskoxError, events
from muskox.federation.enrolment import addresses, credentials, invitation
from muskox.federation.enrolment.coordinator_folder import CoordinatorFolder
from muskox.federation.transport.flower import link, node, wire
from muskox.federation.transport.interface import Lost, Packet
from tests.support.federation_processes import loopback_address, wait_until


class Coordinator:
    def __init__(self, home, network):
        self.home, self.network = home, network
        self.trusted = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.trusted.load_verify_locations(home.certificate)

    def invite(self, site):
        invited = invitation.read(self.home.invite(site, None))
        self.network.receive(0)
        return invited

    def request(self, site, joined, packet, reply_limit=2**10):
        """What the site's node receives."""
        with ThreadPoolExecutor(1) as pool:
            received = pool.submit(joined.receive)
            wait_until(lambda: received.done() or self.session(site) == joined._signer._session)
            self.network.send({site: packet.header}, packet.tensors, reply_limit)
            return received.result(60)

    def session(self, site):
        return self.network.sites()[site].session

    def outcome(self, site):
        return wait_until(lambda: self.network.receive(0.1).get(site))


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory):
    home = CoordinatorFolder.create(tmp_path_factory.mktemp("gateway") / "home", loopback_address())
    with link.open_link(home) as network:
        yield Coordinator(home, network)


@pytest.fixture
def join():
    with ExitStack() as stack:
        yield lambda invited: stack.enter_context(closing(node.Node(invited)))


def test_a_packet_of_several_chunks_goes_there_and_back(coordinator, join):
    site = join(coordinator.invite("plain"))
    # Flower would keep equal chunks as one object.
    packet = Packet(b"{}", bytes(2 * wire.CHUNK) + os.urandom(1000))
    assert coordinator.request("plain", site, packet, 3 * wire.CHUNK) == packet
    site.reply(packet)
    assert coordinator.outcome("plain") == packet


def test_the_superlink_keeps_nothing_of_an_exchange_that_is_over(coordinator, join):
    site, superlink = join(coordinator.invite("tidy")), coordinator.network._superlink

    def held():
        state = superlink._state
        return len(superlink.objects), state.num_message_ins(), state.num_message_res()

    before = held()
    coordinator.request("tidy", site, Packet(b"request", os.urandom(100)))
    site.reply(Packet(b"reply", os.urandom(100)))
    assert all(now > then for now, then in zip(held(), before, strict=True))
    assert coordinator.outcome("tidy").header == b"reply"
    assert held() == before


def test_a_site_does_not_download_the_same_model_twice(coordinator, join, monkeypatch):
    site, model, fetched = join(coordinator.invite("thrifty")), os.urandom(100), []
    coordinator.request("thrifty", site, Packet(b"score", model))
    site.reply(Packet(b"scored"))
    coordinator.outcome("thrifty")
    download = site._download
    monkeypatch.setattr(site, "_download", lambda *what: fetched.append(what) or download(*what))
    assert coordinator.request("thrifty", site, Packet(b"train", model)) == Packet(b"train", model)
    assert len(fetched) == 1


def test_a_new_request_takes_the_place_of_one_that_was_not_fetched(coordinator, join):
    site = join(coordinator.invite("dismissed"))
    site._activate()
    for header in (b"stale", b"leave"):
        coordinator.network.send({"dismissed": header}, b"", 0)
    assert site.receive() == Packet(b"leave")


def test_a_busy_site_stays_online_by_its_heartbeats(coordinator, join):
    site = join(coordinator.invite("busy"))
    coordinator.request("busy", site, Packet(b"request"))
    coordinator.network._gateway.connections["busy"].heard -= 3600
    wait_until(lambda: coordinator.session("busy"))


def test_the_last_reply_of_a_site_that_has_left_is_read(coordinator, join):
    site = join(coordinator.invite("leaver"))
    coordinator.request("leaver", site, Packet(b"request"))
    site.reply(Packet(b"last words"))
    site.close()
    assert coordinator.session("leaver") is None
    assert coordinator.outcome("leaver") == Packet(b"last words")


def test_a_restarted_site_is_let_in_at_once_and_the_old_process_is_told(coordinator, join):
    invited = coordinator.invite("twice")
    old, new = join(invited), join(invited)
    coordinator.request("twice", old, Packet(b"first"))
    new._activate()  # Flower alone refuses this until the old heartbeat has expired
    assert coordinator.outcome("twice") == Lost()
    assert coordinator.request("twice", new, Packet(b"again")) == Packet(b"again")
    with pytest.raises(MuskoxError, match="Another process has joined as twice"):
        old.reply(Packet(b"stale"))


def test_the_gateway_is_the_only_way_in(tmp_path):
    def listening():
        sockets = psutil.Process().net_connections("all")
        # psutil gives a Unix socket no status, and a path only once it is bound.
        return {
            each.laddr
            for each in sockets
            if each.status == psutil.CONN_LISTEN or (each.family == socket.AF_UNIX and each.laddr)
        }

    home = CoordinatorFolder.create(tmp_path / "home", loopback_address())
    sockets, children = listening(), psutil.Process().children()
    with link.open_link(home):
        assert listening() - sockets == {("127.0.0.1", home.address.port)}
        assert set(psutil.Process().children()) <= set(children)


def test_only_the_fleet_routes_that_a_site_needs_can_be_reached(coordinator, join):
    from flwr.superlink.main import create_app  # after muskox has silenced Flower

    routes = create_app().openapi()["paths"]
    assert {"/v1/control/start-run", "/v1/control/register-node"} <= routes.keys()
    url, open_routes = f"https://{coordinator.home.address}", set()
    with httpx.Client(base_url=url, verify=coordinator.trusted) as stranger:
        for route in routes:
            assert stranger.get(route).status_code == 404
            if (status := stranger.post(route).status_code) != 404:
                assert status == wire.NOT_INVITED
                open_routes.add(route)
    assert len(open_routes) == 7
    assert all(route.startswith("/v1/fleet/") for route in open_routes)

    invited = join(coordinator.invite("curious"))
    request = node.fleet_pb2.PullMessagesRequest(node=invited._activate())
    for route in (
        "/v1/control/start-run",
        "/v1/fleet/get-fab",
        "/v1/fleet/%2e%2e/control/start-run",
    ):
        with pytest.raises(httpx.HTTPStatusError, match="404"):
            invited._client._unary_unary(
                path=route, rpc_method="", request=request, response_type=type(request)
            )


def test_nothing_is_served_without_tls(coordinator):
    with pytest.raises(httpx.TransportError):
        httpx.post(f"http://{coordinator.home.address}/v1/fleet/activate-node")


def test_a_key_that_is_not_invited_is_turned_away(coordinator, join):
    invited = coordinator.invite("genuine")
    with pytest.raises(MuskoxError, match="revoked the invitation"):
        join(replace(invited, key=credentials.new_key())).receive()
    impostor = join(invited)
    impostor._signer._key = credentials.new_key()  # it knows only the public key
    with pytest.raises(MuskoxError, match="revoked the invitation"):
        impostor.receive()
    assert coordinator.session("genuine") is None


def test_an_invitation_stays_void_when_its_name_is_invited_again(coordinator, join):
    old = coordinator.invite("again")
    coordinator.home.revoke("again")
    Path("again.invitation").unlink()
    new = join(coordinator.invite("again"))
    with pytest.raises(MuskoxError, match="revoked the invitation of again"):
        join(old).receive()
    coordinator.network.receive(0)
    assert coordinator.request("again", new, Packet(b"hello")) == Packet(b"hello")


def test_a_list_of_sites_that_cannot_be_read_revokes_nobody(coordinator, join, monkeypatch):
    site = join(coordinator.invite("patient"))
    monkeypatch.setattr("muskox.federation.enrolment.coordinator_folder._SITES", "missing.json")
    with pytest.raises(httpx.HTTPStatusError) as refusal:
        site._activate()
    assert refusal.value.response.status_code == wire.NOT_READY


def test_a_site_refuses_another_coordinator(coordinator, join):
    other = credentials.certificate(credentials.new_key())
    with pytest.raises(MuskoxError, match="is not the coordinator that wrote this invitation"):
        join(replace(coordinator.invite("misled"), certificate=other)).receive()


def test_a_version_mismatch_is_named_on_both_sides(coordinator, join, monkeypatch, capsys):
    site, ours = join(coordinator.invite("old")), node.VERSION
    monkeypatch.setattr(node, "VERSION", "muskox 0.0.1")
    with pytest.raises(
        MuskoxError, match=f"coordinator runs {ours}, and this site runs muskox 0.0.1"
    ):
        site.receive()
    with events.shown(True):
        coordinator.network.receive(0)
    assert "Turned old away: it runs muskox 0.0.1" in capsys.readouterr().err
    assert coordinator.session("old") is None


@pytest.mark.parametrize("hours", [-24 * 365, 1])
def test_a_site_with_a_wrong_clock_takes_part(coordinator, join, monkeypatch, hours):
    clock = SimpleNamespace(
        monotonic=time.monotonic, time=lambda: time.time() + 3600 * hours, sleep=time.sleep
    )
    monkeypatch.setattr(node, "time", clock)
    name = f"clock{hours}"
    site = join(coordinator.invite(name))
    coordinator.request(name, site, Packet(b"request"))
    site.reply(Packet(b"reply"))
    assert coordinator.outcome(name) == Packet(b"reply")


def test_a_site_cannot_give_requests_to_another(coordinator, join):
    victim = join(coordinator.invite("victim"))._activate()
    site = join(coordinator.invite("bossy"))
    coordinator.request("bossy", site, Packet(b"request"))
    site._request.message_id, site._request.src_node_id = "", victim.node_id
    site.reply(Packet(b"do this"))
    assert coordinator.outcome("bossy").reason == "it is not a muskox reply"


def test_a_site_cannot_fetch_the_request_of_another(coordinator, join):
    other, nosy = join(coordinator.invite("other")), join(coordinator.invite("nosy"))
    theirs, _ = other._activate(), nosy._activate()
    coordinator.network.send({"other": b"theirs", "nosy": b"its own"}, b"", 2**10)
    assert nosy._fetch(theirs) == Packet(b"its own")
    assert other.receive() == Packet(b"theirs")


@pytest.mark.parametrize("fault", ["run", "addressee", "name", "content", "record"])
def test_a_reply_that_flower_did_not_make_is_refused(coordinator, join, fault):
    site = join(coordinator.invite(fault))
    coordinator.request(fault, site, Packet(b"request"))
    reply = node._reply_to(site._request, Packet(b"reply"))
    (record,) = reply.tree.children[0].children
    match fault:
        case "run":
            reply.envelope.metadata.run_id ^= 1
        case "addressee":
            reply.envelope.metadata.dst_node_id += 1
        case "name":
            record.object_id = "no hash"
        case "content":
            reply.objects[record.object_id]["header"] = b"changed"
        case "record":
            reply = wire.flower_message(reply.envelope.metadata, [wire.ConfigRecord({"other": 1})])
    with suppress(node._AbandonedError):
        site._upload(site._node, reply)
    assert coordinator.outcome(fault).reason == "it is not a muskox reply"


@pytest.mark.parametrize("size", [2**11, 2**20, 2 * wire.CHUNK])
def test_a_reply_over_the_limit_is_refused(coordinator, join, size):
    name = f"large{size}"
    site = join(coordinator.invite(name))
    coordinator.request(name, site, Packet(b"request"), reply_limit=2**10)
    site.reply(Packet(b"reply", os.urandom(size)))
    assert "larger than the 1,024 bytes" in coordinator.outcome(name).reason


@contextmanager
def slow_uplink(address, bytes_per_second):
    """The address of a relay that passes on what a site sends at this rate."""

    def relay(source, target, rate):
        with suppress(OSError), source:
            while data := source.recv(2**14):
                time.sleep(len(data) / rate)
                target.sendall(data)

    def serve():
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(address)
                for way in ((near, far, bytes_per_second), (far, near, float("inf"))):
                    threading.Thread(target=relay, args=way, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield addresses.address(f"127.0.0.1:{listener.getsockname()[1]}")
        listener.shutdown(socket.SHUT_RDWR)


def test_an_upload_may_take_longer_than_the_timeout(coordinator, join, monkeypatch):
    invited, reply = coordinator.invite("remote"), Packet(b"reply", os.urandom(wire.CHUNK))
    gateway = (invited.address.host, invited.address.port)
    with slow_uplink(gateway, wire.CHUNK / 3) as address:
        site = join(replace(invited, address=address))
        coordinator.request("remote", site, Packet(b"request"), 2 * wire.CHUNK)
        push = site._client.PushObject

        def impatient(request):
            """A chunk takes 3 s here against 1 s, as it takes 67 s against 30 s at 0.5 Mbit/s."""
            site._client._client.timeout = 1 if request.ByteSize() > wire.CHUNK else 30
            try:
                return push(request)
            except httpx.TimeoutException:
                pytest.fail("It timed out, and would try again for ever.")

        monkeypatch.setattr(site._client, "PushObject", impatient)
        site.reply(reply)
        assert coordinator.outcome("remote") == reply
        site.close()


def test_half_a_reply_holds_nobody_up(coordinator, join, monkeypatch):
    site = join(coordinator.invite("halting"))
    coordinator.request("halting", site, Packet(b"request"))
    with monkeypatch.context() as patch:
        patch.setattr(site._client, "PushObject", lambda _: None)
        site.reply(Packet(b"reply"))
    assert "halting" not in coordinator.network.receive(0.1)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(site.receive)
        assert coordinator.outcome("halting") == Lost()
        coordinator.network.send({"halting": b"again"}, b"", 2**10)
        assert received.result(60) == Packet(b"again")


def test_a_second_coordinator_on_the_port_is_refused(coordinator):
    with pytest.raises(MuskoxError, match=r"Cannot listen on 127\.0\.0\.1.*Stop the other `serve`"):
        link.open_link(coordinator.home).__enter__()


def test_flower_is_silenced_whatever_the_environment_says():
    code = (
        "import os, muskox.federation.transport.flower.node, flwr.supercore.telemetry as t;"
        "print(t.FLWR_TELEMETRY_ENABLED, os.environ.get('FLWR_INTERNAL_GRPC_CONTROL_API'));"
        "print(os.environ['FLWR_DISABLE_UPDATE_CHECK'], os.environ['no_proxy'])"
    )
    loud = os.environ | {"FLWR_TELEMETRY_ENABLED": "1", "FLWR_INTERNAL_GRPC_CONTROL_API": "1"}
    said = subprocess.check_output([sys.executable, "-c", code], env=loud | {"no_proxy": "lan"})
    assert said.split() == [b"0", b"None", b"1", b"lan,127.0.0.1"]
