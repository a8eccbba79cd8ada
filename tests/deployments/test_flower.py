"""The Flower App on a stock SuperLink and three stock SuperNodes, with TLS and their keys."""

import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
from cryptography.hazmat.primitives import serialization as ssh
from cryptography.hazmat.primitives.asymmetric import ec

from muskox.federation.enrolment import credentials
from tests.docs import pages
from tests.support.common import flags, metrics, same, weights
from tests.support.federation_processes import is_gone, loopback_address, wait_until
from tests.support.federation_sites import CLASSES, DEFAULT

pytestmark = pytest.mark.deployment


class Program:
    def __init__(self, name, words):
        self.log = Path(f"{name}.log")
        with self.log.open("ab") as file:
            program = Path(sys.executable).with_name(words[0])
            self.process = psutil.Popen(
                [program, *words[1:]], stdout=file, stderr=file, start_new_session=True
            )

    def wait_for(self, condition):
        """Each message takes seconds, so a round can outlast the usual patience."""
        for _ in range(1800):
            has_ended = self.process.poll() is not None
            if condition():
                return
            assert not has_ended, self.log.read_text()
            time.sleep(0.5)
        pytest.fail(self.log.read_text())

    def says(self, text, times=1):
        self.wait_for(lambda: self.log.read_text().count(text) >= times)

    def ends(self):
        assert self.process.wait(300) == 0, self.log.read_text()
        return self.log.read_text()


class Deployment:
    def __init__(self):
        self.address, self.programs = loopback_address(), []
        key = credentials.new_key()
        Path("ca.pem").write_text(credentials.issue_authority(key))
        Path("hub.pem").write_text(credentials.issue_server(key, "127.0.0.1"))
        Path(os.environ["FLWR_HOME"]).mkdir()
        Path(os.environ["FLWR_HOME"], "config.toml").write_text(
            f'[superlink]\ndefault = "hub"\n[superlink.hub]\naddress = "{self.address}"\n'
            f'root-certificates = "{Path("ca.pem").absolute()}"\n'
        )

    def start(self, name, words):
        self.programs.append(Program(name, words))
        return self.programs[-1]

    def start_superlink(self):
        tls = "--ssl-ca-certfile ca.pem --ssl-certfile hub.pem --ssl-keyfile hub.pem"
        where = f"--host 127.0.0.1 --port {self.address.partition(':')[2]}"
        link = self.start("link", f"flower-superlink {tls} {where} --enable-supernode-auth".split())

        def answers():
            with suppress(httpx.TransportError):
                return httpx.get(f"https://{self.address}", verify=False, trust_env=False)

        wait_until(answers, link.log.read_text, 0.5)
        return link

    def register(self, site):
        key = ec.generate_private_key(ec.SECP384R1())
        form = ssh.Encoding.PEM, ssh.PrivateFormat.OpenSSH, ssh.NoEncryption()
        Path(f"{site}.key").write_bytes(key.private_bytes(*form))
        public = key.public_key().public_bytes(ssh.Encoding.OpenSSH, ssh.PublicFormat.OpenSSH)
        Path(f"{site}.pub").write_bytes(public)
        self.start("register", ["flwr", "supernode", "register", f"{site}.pub", "hub"]).ends()

    def start_node(self, site):
        changes = {
            "hub.example.org:8000": self.address,
            "east": site,
            "photos": f"sites/{site} --out at-{site}",
        }
        words = from_guide("flower-supernode")
        for old, new in changes.items():
            words = [word.replace(old, new) for word in words]
        return self.start(site, [*words, "--port", loopback_address().partition(":")[2]])

    def find(self, command=""):
        """Among the programs that it has started, and theirs, even where the parent is gone."""
        found, sessions = [], {each.process.pid for each in self.programs}
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                family = {os.getsid(process.pid), *(each.pid for each in process.parents())}
                if family & sessions and command in " ".join(process.cmdline()):
                    found.append(process)
        return found


def from_guide(start):
    lines = (w for b in pages.blocks("docs/federation.md") for w in pages.commands(b.code))
    return next(words for words in lines if " ".join(words).startswith(start))


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def deployment(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    yield (started := Deployment())
    kill(started.find())


def test_a_run_outlives_the_killing_of_a_node_and_of_the_run(deployment, network):
    settings = DEFAULT | {"objective.name": "fatcc", "rounds": 2}
    for site in CLASSES:
        network.join(site, out=f"calm-at-{site}")
    network.serve(settings, out="calm")
    shutil.rmtree(os.environ["MUSKOX_DATA"])  # so that the sites' logs are those of Flower's run
    deployment.start_superlink()
    for site in CLASSES:
        deployment.register(site)
    nodes = {site: deployment.start_node(site) for site in CLASSES}
    write = [*from_guide("muskox federation flower-app"), *flags(settings), "--quorum", "3"]
    deployment.start("write", write).ends()
    run = [*from_guide("flwr run"), "--run-config", 'out="run"']
    first = deployment.start("first", run)
    first.wait_for(lambda: Path("run/metrics.jsonl").exists() and metrics("run"))
    (site,) = deployment.find("federation join west")
    kill([nodes["west"].process])
    nodes["west"].process.wait()
    wait_until(lambda: is_gone(site))
    first.says("west is offline")
    nodes["west"] = deployment.start_node("west")
    first.says("west is online", 2)

    (coordinator,) = deployment.find("flwr-serverapp")
    coordinator.kill()
    second = deployment.start("second", run)
    second.says("/run after round 1 of 2")
    second.says("test images at 3 sites")
    assert "Traceback" not in second.ends()
    wait_until(lambda: not deployment.find("federation join"))

    assert same(weights("run"), weights("calm"))
    assert all(same(weights(f"at-{site}"), weights("run")) for site in CLASSES)
    assert '"unmask"' in Path("federation/audit.jsonl").read_text()
    assert "sent" in Path(os.environ["MUSKOX_DATA"], "sites/east/audit.jsonl").read_text()
