"""Run folders of any shape, written without training."""

import json

import numpy as np
import torch

from muskox.config import keys
from muskox.evaluation.metrics import wilson
from muskox.store.evaluations import Evaluation
from muskox.store.records import ExamplesMark, RunRecord, Summary
from muskox.store.run_folder import RunFolder
from tests.support.common import resolved

EPS = 8 / 255
HOSTILE = [
    "<script>document.title='ran'</script>",
    '"><img src=x onerror="document.title=\'ran\'">',
    "=SUM(A1)",
    r"$\frac{$",
    "Zoë 猫 قطة",
    "{{ 7 * 7 }}",
    "long" * 60,
]
COLLAPSED = {"code": "collapsed", "message": "The model has collapsed: it answers 'cat'."}


def evaluation(robust=0.4, *, classes=("cat", "dog"), attacks=None, samples=200, **changes):
    eps = changes.get("eps", EPS)
    by_class = [
        {"name": name, "images": 9, "clean": 0.9, "samples": 4, "robust": index % 5 / 4}
        for index, name in enumerate(classes)
    ]
    usual = {
        "rounds": 3,
        "clean": 0.875,
        "robust": robust,
        "interval": list(wilson(round(robust * samples), samples)),
        "images": 500,
        "samples": samples,
        "suite": "quick",
        "eps": eps,
        "norm": "linf",
        "warnings": [],
        "attacks": [
            {
                "name": name,
                "kind": "iterated",
                "accuracy": accuracy,
                "alone": bool(attacks or not i),
            }
            for i, (name, accuracy) in enumerate(
                (attacks or {"PGD-10": robust + 0.05, "APGD-T": robust}).items()
            )
        ],
        "by_class": by_class,
        "by_eps": [
            {"eps": eps * factor, "accuracy": accuracy}
            for factor, accuracy in ((0, 0.875), (1, robust), (2, robust / 3))
        ],
        "by_corruption": {"resolution": 0.71, "eyes": 0.32, "dark": 0.13, "bright": 0.64},
    }
    return Evaluation(**usual | changes)


def unmeasured():
    return Evaluation(rounds=3, clean=0.875, images=500)


def write_run(
    path,
    own=None,
    *,
    classes=("cat", "dog"),
    clients=4,
    rounds=3,
    trained=None,
    settings=None,
    **data,
):
    """`trained` stops the run after so many rounds. `data` changes that part of its record."""
    folder, draw = RunFolder(path), np.random.default_rng(0)
    flat = keys.table(resolved({"rounds": rounds, "attack.eps": EPS}))
    counts = draw.integers(0, 30, (clients, len(classes))) + np.eye(1, len(classes), dtype=int)
    record = {
        "settings": flat | (settings or {}),
        "classes": list(classes),
        "data": {
            "fingerprint": "same",
            "train": int(counts.sum()),
            "images": 1,
            "validation": 0,
            "test": 0,
            "class_counts": counts.tolist(),
        }
        | data,
        "schedule_changes": [],
    }
    folder.save_record(RunRecord(**record))
    lines = (_round(number, clients) for number in range(rounds if trained is None else trained))
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if trained is None:
        own = (own or evaluation(classes=classes)).changed(rounds=rounds)
        figures = {"clean": own.clean, "robust": own.robust, "evaluation": own, "skipped": 0}
        folder.save_summary(Summary(classes=classes, rounds=rounds, schedule_changes=[], **figures))
        folder.save_evaluation("own", own)
        write_examples(folder, rounds)
    return folder


def write_examples(folder, rounds):
    clean, labels = torch.full((2, 3, 8, 8), 0.2), torch.tensor([0, 1])
    tensors = {"clean": clean, "attacked": clean + EPS, "labels": labels}
    tensors |= {"before": labels.clone(), "after": labels.flip(0)}
    folder.save_examples(tensors, ExamplesMark(rounds=rounds, eps=EPS, norm="linf"))


def _round(index, clients):
    """Client 0 is adversarial, 1 is plain and corrupted, 2 sits out, and some others take turns."""
    roles = [(0, 1.0, False), (1, 0.0, True)]
    roles += [(client, client % 2, False) for client in range(3 + index % 23, clients, 23)]
    return {
        "round": index + 1,
        "lr": 0.1,
        "attacked": 0.5,
        "seconds": 1.0,
        "loss": 2 / (index + 1),
        "on": "validation",
        "clean": 0.9 - 0.5 / (index + 1),
        "pgd": 0.5 - 0.4 / (index + 1),
        "clients": [
            {"client": c, "loss": 1, "attacked": a, "corrupted": bad} for c, a, bad in roles
        ],
    }
