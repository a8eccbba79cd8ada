"""What the transport takes from Flower beyond its public API. Run this first on an upgrade.

Each test imports what it tests, so that one missing name fails one test.
"""

import ast
import hashlib
import inspect
import logging
import math
import pkgutil
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest

import muskox
from muskox.federation.transport import flower  # silences Flower, and imports none of it

SOURCE = Path(muskox.__file__).parent
TRANSPORT = Path(flower.__file__).parents[1]
PUBLIC = "flwr.app."
# Each becomes a fixture, which a test must ask for.
INTERNALS = {
    "serde": "flwr.common.serde",
    "superlink_node": "flwr.common.constant.SUPERLINK_NODE_ID",
    "fleet_pb2": "flwr.proto.fleet_pb2",
    "heartbeat_pb2": "flwr.proto.heartbeat_pb2",
    "message_pb2": "flwr.proto.message_pb2",
    "node_pb2": "flwr.proto.node_pb2",
    "state_class": "flwr.server.superlink.linkstate.InMemoryLinkState",
    "federation_id": "flwr.supercore.constant.NOOP_FEDERATION_ID",
    "inflatable": "flwr.supercore.inflatable.inflatable_object",
    "store_class": "flwr.supercore.object_store.in_memory_object_store.InMemoryObjectStore",
    "call_type": "flwr.supercore.protobuf.client.ProtobufCall",
    "context_class": "flwr.supercore.protobuf.client.ProtobufRequestContext",
    "manager_class": "flwr.superlink.federation.NoOpFederationManager",
    "client_class": "flwr.supernode.fleet_http_client.FleetHttpClient",
}


def importing(name):
    @pytest.fixture
    def imported():
        return pkgutil.resolve_name(name)

    return imported


globals().update({fixture: importing(name) for fixture, name in INTERNALS.items()})


def flower_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
            yield from (name for name in names if name.partition(".")[0] == "flwr")


def test_each_internal_that_the_transport_imports_has_a_test():
    imported = {name for path in TRANSPORT.rglob("*.py") for name in flower_imports(path)}
    assert {name for name in imported if not name.startswith(PUBLIC)} == {*INTERNALS.values()}
    tests = [test for name, test in globals().items() if name.startswith("test_")]
    asked = {name for test in tests for name in inspect.signature(test).parameters}
    assert INTERNALS.keys() <= asked


def test_the_transport_reaches_for_one_private_attribute():
    reached = {
        ast.unparse(node)
        for path in TRANSPORT.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and ast.unparse(node.value) != "self"
    }
    assert reached == {"self._client._client"}


def test_nothing_outside_the_transport_imports_flower():
    importers = {path for path in SOURCE.rglob("*.py") if any(flower_imports(path))}
    assert importers
    assert {path for path in importers if not path.is_relative_to(TRANSPORT)} == set()


def record(value=b"x"):
    from flwr.app import ConfigRecord

    return ConfigRecord({"data": value})


def content(*records):
    from flwr.app import RecordDict

    return RecordDict({str(position): each for position, each in enumerate(records)})


@pytest.fixture
def message(serde, message_pb2):
    def make(**fields):
        fields = {"created_at": time.time(), "ttl": 1e9, "message_type": "train"} | fields
        envelope = message_pb2.Message(metadata=message_pb2.Metadata(**fields))
        envelope.content.SetInParent()
        return serde.message_from_proto(envelope)

    return make


@pytest.fixture
def link(state_class, store_class, manager_class, federation_id, superlink_node, message):
    """A state with one node, and an request for it."""
    state = state_class(manager_class(), store_class())
    run = state.create_run(None, None, None, {}, federation_id, None, None, "")
    node = state.create_node("", "", b"key", 0)
    state.activate_node(node, heartbeat_interval=math.inf)
    request = message(
        run_id=run, message_id="request", src_node_id=superlink_node, dst_node_id=node
    )
    assert state.store_message_ins(request) == "request"
    return state, node, request.metadata


def reply_fields(request):
    return {
        "run_id": request.run_id,
        "message_id": "reply",
        "reply_to_message_id": request.message_id,
        "src_node_id": request.dst_node_id,
        "dst_node_id": request.src_node_id,
        "created_at": request.created_at,
    }


def test_serde_keeps_the_metadata_of_an_empty_message(serde, message):
    sent = serde.message_to_proto(message(message_id="name", dst_node_id=7))
    assert (sent.metadata.message_id, sent.metadata.dst_node_id) == ("name", 7)
    assert sent.HasField("content")


def test_a_message_is_named_without_its_own_name(message):
    assert len({message(message_id=name, created_at=1).object_id for name in ("", "a")}) == 1


def test_a_record_is_named_by_the_hash_of_what_it_inflates_from():
    deflated = record().deflate()
    assert record().object_id == hashlib.sha256(deflated).hexdigest()
    assert type(record()).inflate(deflated) == record()


def test_a_tree_is_a_message_then_its_content_then_its_records(inflatable, message):
    whole = message()
    whole.content = content(record(b"a"), record(b"b"))
    tree = inflatable.get_object_tree(whole)
    (middle,) = tree.children
    leaves = [leaf.object_id for leaf in middle.children]
    assert leaves == [record(b"a").object_id, record(b"b").object_id]
    names = inflatable.get_all_nested_objects(whole).keys()
    assert names == {tree.object_id, middle.object_id, *leaves}


def test_a_record_can_be_hashed_only_once(inflatable):
    changing = record()
    with inflatable.no_object_id_recompute():
        name = changing.object_id
        changing["data"] = b"other"
        assert changing.object_id == name


def test_the_store_keeps_a_shared_record_once_and_until_its_last_use(store_class, inflatable):
    store, shared = store_class(), record()
    first, second = (inflatable.get_object_tree(content(shared, record(n))) for n in (b"1", b"2"))
    assert shared.object_id in store.preregister(1, first)
    store.put(shared.object_id, shared.deflate())
    assert shared.object_id not in store.preregister(1, second)
    assert store.get_object_tree(second.object_id) == second
    store.delete(first.object_id)
    assert store.get(shared.object_id) == shared.deflate()
    for name in (second.object_id, ""):
        store.delete(name)
    assert len(store) == 0


def test_the_store_refuses_content_under_another_name(store_class, inflatable):
    store = store_class()
    (name,) = store.preregister(1, inflatable.get_object_tree(record()))
    with pytest.raises(ValueError, match="does not match"):
        store.put(name, record(b"other").deflate())
    assert not store.get(name)


def test_the_state_hands_a_request_out_once_in_a_run_that_never_started(state_class, link):
    state, node, _ = link
    assert isinstance(state, state_class)
    assert state.get_message_ins(node + 1, limit=1) == []
    assert [each.metadata.message_id for each in state.get_message_ins(node, limit=1)] == [
        "request"
    ]
    assert state.get_message_ins(node, limit=1) == []


def test_a_node_can_be_online_for_ever_without_heartbeats(link):
    state, node, _ = link
    (info,) = state.get_node_info()
    assert (info.status, info.online_until) == ("online", math.inf)
    assert state.get_node_id_by_public_key(b"key") == node


def test_a_reply_may_be_stored_twice_and_is_deleted_with_its_request(link, message):
    state, _, request = link
    for _ in range(2):
        assert state.store_message_res(message(**reply_fields(request))) == "reply"
    state.delete_messages({"request"})
    assert (state.num_message_ins(), state.num_message_res()) == (0, 0)


def test_the_state_takes_replies_only_for_the_superlink(superlink_node, link, message):
    state, _, request = link
    astray = reply_fields(request) | {"dst_node_id": superlink_node + 1}
    assert state.store_message_res(message(**astray)) is None


def test_every_node_belongs_to_the_default_federation(manager_class, federation_id):
    assert manager_class().has_node(7, federation_id)


def fields(kind):
    return set(kind.DESCRIPTOR.fields_by_name)


def test_the_fields_of_the_fleet_messages(fleet_pb2):
    assert "node_id" in fields(fleet_pb2.ActivateNodeResponse)
    assert "node_id" in fields(fleet_pb2.DeactivateNodeRequest)
    assert "node" in fields(fleet_pb2.PullMessagesRequest)
    assert {"messages_list", "message_object_trees"} <= fields(fleet_pb2.PullMessagesResponse)
    assert {"messages_list", "message_object_trees"} <= fields(fleet_pb2.PushMessagesRequest)
    assert "objects_to_push" in fields(fleet_pb2.PushMessagesResponse)


def test_the_fields_of_the_object_messages(message_pb2):
    assert {"node", "object_id"} <= fields(message_pb2.PullObjectRequest)
    assert {"object_available", "object_content"} <= fields(message_pb2.PullObjectResponse)
    assert {"node", "object_id", "object_content"} <= fields(message_pb2.PushObjectRequest)
    assert "stored" in fields(message_pb2.PushObjectResponse)


def test_a_heartbeat_names_its_node(heartbeat_pb2, node_pb2):
    assert heartbeat_pb2.SendNodeHeartbeatRequest(node=node_pb2.Node(node_id=7)).node.node_id == 7


class Answering:
    """An interceptor that answers by itself, so that nothing is sent."""

    def __init__(self, status=200):
        self.status, self.seen = status, []

    def intercept(self, context, call_next):
        self.seen.append(context)
        return httpx.Response(self.status, request=context.request)


@pytest.mark.parametrize(
    ("method", "route"),
    {
        "ActivateNode": "activate-node",
        "DeactivateNode": "deactivate-node",
        "SendNodeHeartbeat": "send-node-heartbeat",
        "PullMessages": "pull-messages",
        "PullObject": "pull-object",
        "PushMessages": "push-messages",
        "PushObject": "push-object",
    }.items(),
)
def test_the_client_posts_to_the_gateways_routes(client_class, node_pb2, method, route):
    answering = Answering()
    with closing(client_class("http://127.0.0.1", interceptors=[answering])) as client:
        getattr(client, method)(node_pb2.Node())
    (request,) = (context.request for context in answering.seen)
    assert (request.method, request.url.path) == ("POST", f"/v1/fleet/{route}")


def test_the_client_raises_a_refusal_and_does_not_retry(client_class, node_pb2):
    answering = Answering(503)
    client = client_class("http://127.0.0.1", interceptors=[answering])
    with closing(client), pytest.raises(httpx.HTTPStatusError):
        client.PullMessages(node_pb2.Node())
    assert len(answering.seen) == 1


def test_an_interceptor_sees_the_body_and_the_timeout(
    client_class, context_class, call_type, node_pb2
):
    answering, sent = Answering(), node_pb2.Node(node_id=7)
    with closing(client_class("http://127.0.0.1", interceptors=[answering])) as client:
        client.PullMessages(sent)
    (context,) = answering.seen
    assert isinstance(context, context_class)
    assert call_type.__args__ == (context_class, httpx.Response)
    assert context.request.content == sent.SerializeToString()
    assert context.request.extensions["timeout"]["read"] == 30  # longer than a poll is held


def test_the_clients_redirects_are_switched_on_its_private_httpx_client(client_class):
    with closing(client_class("http://127.0.0.1")) as client:
        assert isinstance(client._client, httpx.Client)


def test_flower_takes_its_log_level_from_the_environment():
    from flwr.supercore.logger import console_handler

    assert console_handler.level == logging.CRITICAL
