"""The Flower App, on a stand-in for the grid. tests/deployments has the real one."""

import ast
import itertools
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import muskox
from muskox import events
from muskox.config import recipes
from muskox.federation.transport.flower import content, link, relay
from muskox.federation.transport.interface import Lost, Packet
from tests.docs import command_lines
from tests.support.federation_processes import wait_until

REPLY = Packet(b"reply", b"tensors")


class Grid:
    """Each node is the fields that it replies with."""

    def __init__(self, **nodes):
        self.nodes = {n: {"site": s, "session": x} for n, (s, x) in enumerate(nodes.items())}
        self.waiting, self._names = {}, map(str, itertools.count())

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        self.waiting[name := next(self._names)] = messages[0]
        return [name]

    def pull_messages(self, names):
        for name in self.waiting.keys() & names:
            records, node, _ = self.waiting.pop(name)
            request, about = content.unpack(records)
            is_asked = request.header and about["session"] == self.nodes[node].get("session")
            yield SimpleNamespace(
                metadata=SimpleNamespace(reply_to_message_id=name),
                has_error=lambda: False,
                content=content.pack(REPLY if is_asked else content.NOTHING, **self.nodes[node]),
            )


@pytest.fixture
def grid(monkeypatch):
    monkeypatch.setattr(link, "Message", lambda *parts: parts)
    monkeypatch.setattr(link, "time", SimpleNamespace(monotonic=time.monotonic, sleep=abs))
    return Grid(east="1", west="2")


def start(grid):
    (started := link.GridLink(grid)).wait_for_sites(1, 60)
    return started


def test_nodes_that_are_no_usable_site_are_named_and_left_out(grid, capsys):
    twin, old = {"site": "east", "session": "3"}, {"site": "a", "session": "4", "protocol": "1"}
    grid.nodes |= {2: twin, 3: old, 4: {}, 5: {"site": "../up", "session": "5"}}
    with events.shown(True):
        assert {k: v.session for k, v in start(grid).sites().items()} == {"east": "1", "west": "2"}
    said = capsys.readouterr().err
    for reason in ("is east already", "speaks protocol 1", "No site runs", "cannot name a site"):
        assert reason in said


def test_each_request_has_one_outcome(grid, monkeypatch):
    network = start(grid)
    network.send({"east": b"a", "west": b"b"}, b"model", 12)
    grid.nodes[1]["session"] = "restarted"
    assert network.receive(0) == {"east": REPLY, "west": Lost()}
    network.send({"east": b"a", "west": b"b"}, b"", 11)
    del grid.nodes[1]
    outcomes = network.receive(0)
    assert (outcomes["west"], network.sites()["west"].session) == (Lost(), None)
    assert "larger than the 11 bytes" in outcomes["east"].reason

    network.send({"east": b"a"}, b"", 12)
    grid.waiting.clear()  # the node restarts between two looks
    assert network.receive(0) == {}
    monkeypatch.setattr(link, "_PROBE_SECONDS", 0)
    assert network.receive(0) == {"east": Lost()}


@pytest.mark.parametrize(
    ("config", "message"),
    [({}, "--node-config"), ({"muskox": "east --data /private/nowhere --dry-run"}, "--dry-run")],
)
def test_a_nodes_mistake_stays_in_its_own_log(monkeypatch, capfd, config, message):
    monkeypatch.setattr(relay, "Message", lambda records, reply_to: records)
    context = SimpleNamespace(node_config=config, run_id=1, state=content.RecordDict())
    request = SimpleNamespace(content=content.pack(content.NOTHING))
    assert list(content.unpack(relay.relay(request, context))[1]) == ["protocol"]
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("It was started again."))
    relay.relay(request, context)
    assert message in wait_until(lambda: capfd.readouterr().err)


def test_the_app_carries_the_recipe():
    Path("mine.toml").write_text('preset = "fatcc-fashion"\nmodel.widths = [4, 6, 16, 8]\n')
    typed = ["attack.eps=8/255", "data.classes=a b,c", "schedule.sampled=all"]
    flags = [word for each in typed for word in ("--set", each)]
    for _ in range(2):
        command_lines.run(["muskox", "federation", "flower-app", "mine.toml", "--out", "a", *flags])
    config = tomllib.loads(Path("a/pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    carried = tomllib.loads(config["settings"])
    expected = recipes.read("mine.toml", recipes.parse_assignments(typed))
    assert recipes.read(carried.pop("preset"), carried) == expected

    Path("pyproject.toml").write_text("[project]\n")
    with pytest.raises(AssertionError):
        command_lines.run(["muskox", "federation", "flower-app", "--out", "."])
    assert Path("pyproject.toml").read_text() == "[project]\n"


def test_it_uses_flowers_public_api_alone_and_a_message_loads_no_pytorch():
    used = set()
    for path in Path(muskox.__file__).parent.rglob("*.py"):
        if "flwr" in (text := path.read_text("utf-8")):
            for node in ast.walk(ast.parse(text)):
                used |= {node.module} if isinstance(node, ast.ImportFrom) else set()
                used |= (
                    {each.name for each in node.names} if isinstance(node, ast.Import) else set()
                )
    public = {"flwr.app", "flwr.clientapp", "flwr.serverapp"}
    assert {name for name in used if name.startswith("flwr")} == public
    code = "import sys, muskox.cli.flower; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
