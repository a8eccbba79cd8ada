"""`backend=ray`, on a real cluster of two nodes."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import muskox
from muskox import MuskoxError
from muskox.store.run_folder import RunFolder
from tests.docs import pages
from tests.support.common import MUSKOX, TINY, flags, metrics, same, weights, write_folder
from tests.support.federation_processes import wait_until

pytestmark = pytest.mark.deployment
RAY = {"backend": "ray", "threads": 1}
PLUGIN = """
import os
from muskox import MuskoxError
from torch.nn import functional

def loss(model, x, y, perturb, context):
    if os.getpid() != {driver}:
        {fault}
    return functional.cross_entropy(model(x), y), {{}}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("ray")
    # Without this file, Ray's head asks the clouds' metadata addresses, even with usage stats off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # its address is then loopback
        import ray
        from ray.cluster_utils import Cluster

        started = Cluster(initialize_head=True, head_node_args={"include_dashboard": False})
        try:
            patch.setenv("RAY_ADDRESS", started.address)
            started.add_node()
            yield started
        finally:
            ray.shutdown()
            started.shutdown()


def test_without_a_cluster_none_is_started(train, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_TMPDIR", str(Path.cwd()))
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(MuskoxError, match="no Ray cluster answers"):
        train(RAY)


def test_the_guides_commands_give_the_local_runs_model(cluster):
    study, block = [*pages.blocks("docs/federation.md")][-2:]
    write_folder("photos")
    Path(study.file_name).write_text(study.code)
    tiny = flags(TINY | {"threads": 1})
    for words in pages.commands(block.code):
        if words[0] == "muskox":
            said = subprocess.run([*MUSKOX, *words[1:], *tiny], capture_output=True, text=True)
            assert said.returncode == 0, said.stderr
    local = muskox.train(data="photos", out="local", settings=TINY | {"threads": 1})
    assert same(weights("on-ray"), weights(local))
    logs = [path.read_text() for path in Path("sweeps/logs").iterdir()]
    assert ["Training on 2 Ray workers" in log for log in logs] == [True, True]


def test_the_photo_recipe_gives_the_local_runs_model(cluster, photo_models, train):
    settings = {"rounds": 3, "clients": 3, "threads": 1, "evaluation.suite": "none"}
    settings |= {"model.enlarge": 1, "precision": "float32", "evaluation.every": 0}
    given = {"data": write_folder("photos", each=30, side=64), "progress": False}
    local = muskox.train("photos", settings=settings, out="local", **given)
    spread = muskox.train("photos", settings=settings | RAY, out="spread", **given)
    assert same(weights(spread), weights(local))


def test_a_run_outlives_a_lost_node(cluster, train, monkeypatch, capsys):
    """Its plug-in is a file that no worker can import, and keeps tensors at each client."""
    shutil.copy(pages.ROOT / "examples/scaffold.py", "mine.py")
    settings = {"objective.name": "mine:Scaffold", "clients": 7, "rounds": 4, "threads": 1}
    local, commit = train(settings), RunFolder.commit
    from muskox.training.backends import ray_cluster

    wait = ray_cluster._Cluster._wait_for_workers

    def wait_for_both(workers):
        wait_until(lambda: len(wait(workers)) > len(cluster.worker_nodes))
        return wait(workers)

    def commit_and_kill(folder, state, *others, **options):
        commit(folder, state, *others, **options)
        if state.round == 2:
            cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)

    monkeypatch.setattr(ray_cluster._Cluster, "_wait_for_workers", wait_for_both)
    monkeypatch.setattr(RunFolder, "commit", commit_and_kill)
    spread = train(settings | RAY, progress=True)
    assert "A Ray worker was lost" in capsys.readouterr().err
    assert same(weights(spread), weights(local))
    assert [line["loss"] for line in metrics(spread)] == [line["loss"] for line in metrics(local)]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise MuskoxError('Not here.')", "^Not here"), ("os._exit(1)", "3 Ray workers were lost")],
)
def test_a_client_that_fails_on_its_worker_stops_the_run(cluster, train, fault, message):
    Path("bad.py").write_text(PLUGIN.format(fault=fault, driver=os.getpid()))
    with pytest.raises(MuskoxError, match=message):
        train(RAY | {"objective.name": "bad:loss"})
