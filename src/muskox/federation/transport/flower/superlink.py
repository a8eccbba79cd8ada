"""The messages in flight, in the state and the object store of Flower's SuperLink.

Flower's own server is not started. It would open a port with control routes that have no login.
Nothing is kept on disk: the checkpoint and the list of invited sites are all that a restart needs.
"""

import math
import time

from flwr.common import serde
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto import fleet_pb2, message_pb2
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.superlink.federation import NoOpFederationManager

from muskox.federation.transport.flower import wire

_FOR_EVER = 1e9  # seconds that a message lives: deadlines are ours to keep


class SuperLink:
    def __init__(self) -> None:
        self.objects = InMemoryObjectStore()
        self._state = InMemoryLinkState(NoOpFederationManager(), self.objects)
        # Every message belongs to a run. This one has no code, and nothing starts or ends it.
        self._run = self._state.create_run(None, None, None, {}, NOOP_FEDERATION_ID, None, None, "")

    def register(self, public_key: str) -> int:
        """A node that owes Flower no heartbeat, since the gateway judges who is online."""
        key = public_key.encode()
        node = self._state.get_node_id_by_public_key(key) or self._state.create_node("", "", key, 0)
        self._state.activate_node(node, heartbeat_interval=math.inf)
        return node

    def addressed_to(self, node: int) -> message_pb2.Metadata:
        return message_pb2.Metadata(
            run_id=self._run,
            src_node_id=SUPERLINK_NODE_ID,
            dst_node_id=node,
            created_at=time.time(),
            ttl=_FOR_EVER,
            message_type="train",
        )

    def store(self, message: wire.FlowerMessage) -> None:
        """Stores the objects that no other message holds already."""
        for name in self.objects.preregister(self._run, message.tree):
            self.objects.put(name, message.objects[name].deflate())

    def post(self, message: wire.FlowerMessage) -> None:
        self._state.store_message_ins(serde.message_from_proto(message.envelope))

    def hand_out(self, node: int) -> fleet_pb2.PullMessagesResponse:
        requests = self._state.get_message_ins(node, limit=1)
        return fleet_pb2.PullMessagesResponse(
            messages_list=map(serde.message_to_proto, requests),
            message_object_trees=[
                self.objects.get_object_tree(request.metadata.message_id) for request in requests
            ],
        )

    def expect(self, reply: message_pb2.Message, tree: message_pb2.ObjectTree) -> list[str]:
        """The objects that are still to come. It may raise anything for a malformed reply."""
        if not self._state.store_message_res(serde.message_from_proto(reply)):
            raise ValueError("Flower refused the reply")
        return self.objects.preregister(self._run, tree)

    def records(self, message_id: str) -> list[bytes]:
        names = set(wire.record_ids(self.objects.get_object_tree(message_id)))
        return [self.objects.get(name) or b"" for name in names]

    def discard(self, request_id: str, reply_id: str) -> None:
        self._state.delete_messages({request_id})
        self.objects.delete(request_id)
        self.objects.delete(reply_id)
