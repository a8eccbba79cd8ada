"""Makes the manual's examples finish in moments, without changing their text."""

import socket
import sys

import huggingface_hub
import pyautoattack

from muskox.config import keys, recipes
from muskox.report import writer
from tests.support.sweeps import run_in_process

SCORING = {"evaluation.samples": 2}
TRAINING = SCORING | {"rounds": 2, "training.steps": 1, "evaluation.every": 0}


def scale_down(monkeypatch):
    """Lays small settings over all that are read, and gives AutoAttack two steps."""
    read, build = recipes.read, pyautoattack.AutoAttack.__init__

    def read_small(recipe=None, overrides=None):
        read(recipe, overrides)  # so that a mistake in a setting is seen before it is replaced
        small = SCORING if sys.argv[:2] == ["muskox", "evaluate"] else TRAINING
        return read(recipe, keys.flatten(overrides or {}) | small)

    def build_short(attack, *arguments, **options):
        build(attack, *arguments, **options)
        attack.apgd.n_iter = attack.apgd_targeted.n_iter = attack.fab.n_iter = 2
        attack.square.n_queries = 2

    monkeypatch.setattr(recipes, "read", read_small)
    monkeypatch.setattr(pyautoattack.AutoAttack, "__init__", build_short)
    write_report = writer.write_report
    run_in_process(monkeypatch)
    monkeypatch.setattr(writer, "write_report", write_report)  # the manual promises reports


def go_offline(monkeypatch, hub):
    """The folder `hub` stands in for huggingface.co."""

    def refuse(*_, **__):
        raise OSError("the manual's tests are offline")

    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *path, revision: str(hub.joinpath(*path))
    )
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


def clear_caches():
    """The leaderboard remembers its terms, and no other test may get the small ones."""
    for name, module in [*sys.modules.items()]:
        if name.startswith("muskox.sweep"):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()
