"""Sweeps of tiny runs, for the tests of sweeps and of the leaderboard."""

import csv
from pathlib import Path

import numpy as np
import tomli_w

from muskox.sweep.execute import jobs, local, training
from muskox.sweep.folder import SweepFolder
from muskox.sweep.spec import plans, study_file
from tests.support.common import TINY, blobs

OUT = Path("out")
ATTACKED = {"evaluation.attacks": ["fgsm"], "evaluation.samples": 8}
TWO_RATES = {"grid": {"training.lr": [0.01, 0.1]}}


def save_data(seed):
    x, y = blobs(seed=seed)
    np.savez("blobs.npz", x_train=x, y_train=y)


def write_sweep(values, name="mine.toml"):
    if not Path("blobs.npz").exists():
        save_data(0)
    Path(name).write_text(tomli_w.dumps(TINY | {"data.source": "blobs.npz"} | values))
    return name


def plan(values, name="mine.toml", **request):
    study = study_file.load(write_sweep(values, name))
    return plans.plan(study, plans.SweepRequest(**request), OUT)


def make_jobs(values):
    return jobs.make_jobs(plan(values), SweepFolder(OUT))


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_runs(study="mine"):
    return read_csv(OUT / "results" / study / "runs.csv")


def read_histories():
    """Each round's time is in these, so a run that trained again would differ."""
    return {path: path.read_bytes() for path in OUT.glob("runs/*/metrics.jsonl")}


def skip_plots(monkeypatch):
    monkeypatch.setattr("muskox.sweep.tables.charts.draw", lambda _: (b"", b""))


def run_in_process(monkeypatch):
    """Without worker processes, run reports or plots, which take longer than the runs."""

    def run(pending, _):
        for job in pending:
            job.prepare()
            training.train_and_score(job)
            yield job

    monkeypatch.setattr(local, "run", run)
    monkeypatch.setattr("muskox.report.writer.write_report", lambda *_, **__: None)
    skip_plots(monkeypatch)


def shrink_sample(monkeypatch, train, test):
    """The embedded sample's first images, in place of all of it."""
    from muskox.data.readers import builtin_datasets

    most = {"train": train, "test": test}
    whole = builtin_datasets.read("sample")
    part = {name: array[: most.get(name[2:])] for name, array in whole.items()}
    monkeypatch.setattr(builtin_datasets, "read", {"sample": part}.__getitem__)
