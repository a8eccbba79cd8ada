"""`muskox sweep` on tiny real runs."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import numpy as np
import psutil
import pytest
import tomli_w

import muskox
from muskox.errors import MuskoxError
from muskox.report.writer import find_runs, write_report
from muskox.sweep import driver
from muskox.sweep.execute import jobs, local, slurm, work
from muskox.sweep.folder import SweepFolder
from muskox.sweep.spec import plans, study_file
from tests.support.common import MUSKOX, TINY, blobs, metrics, snapshot

OUT = Path("out")
ATTACKED = {"evaluation.attacks": ["fgsm"], "evaluation.samples": 8}
TWO_RATES = {"grid": {"training.lr": [0.01, 0.1]}}


def write(values, name="mine.toml"):
    if not Path("blobs.npz").exists():
        save_data(0)
    Path(name).write_text(tomli_w.dumps(TINY | {"data.source": "blobs.npz"} | values))
    return name


def save_data(seed):
    x, y = blobs(seed=seed)
    np.savez("blobs.npz", x_train=x, y_train=y)


def plan(values, name="mine.toml", **options):
    return plans.plan(study_file.load(write(values, name)), plans.SweepRequest(**options))


def raw(study="mine"):
    with (OUT / "results" / study / "runs.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def histories():
    """Each round's time is in these, so a run that trained again would differ."""
    return {path: path.read_bytes() for path in OUT.glob("runs/*/metrics.jsonl")}


def in_process(monkeypatch):
    """Without worker processes, run reports or plots, which take longer than the runs."""

    def run(pending, _):
        for job in pending:
            job.begin()
            work.carry_out(job)
            yield job

    monkeypatch.setattr(local, "run", run)
    monkeypatch.setattr("muskox.report.writer.write_report", lambda *_, **__: None)
    monkeypatch.setattr("muskox.sweep.tables.figures.drawn", lambda _: (b"", b""))


@pytest.fixture
def sweep(monkeypatch):
    in_process(monkeypatch)
    return lambda *given, **options: driver.run(plan(*given, **options), OUT, None, None)


def command(*arguments):
    return subprocess.run(
        [*MUSKOX, "sweep", *arguments], capture_output=True, text=True, timeout=300, check=False
    )


def test_the_command_carries_on_past_a_failure_and_reports_it():
    file = write({"grid": {"clients": [1000, 2, 3]}})
    Path("random.py").write_text("raise SystemExit('a file of the user was imported')")
    done = subprocess.run(
        [sys.executable, "-P", "-m", "muskox", "sweep", file, "--out", "out", "--jobs", "2"],
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    Path("random.py").unlink()
    assert done.returncode == 1, done.stderr
    assert "Failed: 1000, seed 0. There are 1,000 clients but only" in done.stderr
    assert "Traceback" not in done.stderr
    assert [row["status"] for row in raw()] == ["failed", "done", "done"]
    assert (OUT / "results/mine/table.md").read_text("utf-8") in done.stdout
    assert (OUT / "results/mine/plots/table-1.svg").stat().st_size
    listed = command(file, "--out", "out", "--list").stdout.splitlines()
    assert [line.split()[0] for line in listed] == ["failed", "done", "done", "3"]


def test_listing_writes_nothing_and_the_studies_need_no_pytorch():
    script = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); "
    command_line = [sys.executable, "-c", script + "import muskox.__main__", "sweep", "--list"]
    assert subprocess.check_output(command_line, text=True).splitlines()[-1] == "False"
    listed = command("fatcc-table2", "--out", "out", "--list").stdout.splitlines()
    assert listed[-1] == "9 runs fill 9 places in the tables, and 0 are done."
    assert not OUT.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fatcc"], "--out DIR"),
        (["fatcc-tabel4", "--out", "out"], "Did you mean 'fatcc-table4'"),
        (["flats", "--out", "out"], "--data PATH"),
        (["flats", "--out", "out", "--data", "nowhere"], "nowhere does not exist"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(arguments, message):
    done = command(*arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert not OUT.exists()


def test_a_run_of_a_sweep_is_the_run_that_train_makes(sweep):
    sweep(ATTACKED | {"seeds": [3]})
    alone = muskox.train(data="blobs.npz", settings=TINY | ATTACKED | {"seed": 3}, progress=False)
    (row,) = raw()
    model = "model.safetensors"
    assert (OUT / "runs" / row["run"] / model).read_bytes() == (alone.path / model).read_bytes()
    assert float(row["Clean"]) == pytest.approx(100 * alone.clean, abs=1e-3)
    assert float(row["Robust"]) == pytest.approx(100 * alone.robust, abs=1e-3)


def test_files_share_runs_and_a_repeat_touches_none(sweep):
    sweep(TWO_RATES)
    before = snapshot(OUT / "runs")
    sweep(TWO_RATES)
    sweep({"grid": {"Rate": {"High": {"training.lr": "10%"}}}}, "other.toml")
    assert snapshot(OUT / "runs") == before
    assert raw("other")[0]["run"] == raw()[1]["run"]


def test_other_evaluation_settings_score_again_without_training(sweep):
    sweep(ATTACKED | {"rounds": 3})
    before = histories()
    ending = sweep(
        ATTACKED | {"rounds": 3}, changes={"evaluation.samples": 5, "evaluation.last": 3}
    )
    assert histories() == before
    assert [(row["round"], row["samples"]) for row in raw()] == [("1", "5"), ("2", "5"), ("3", "5")]
    assert "--set evaluation.samples=5" in ending.tables


def test_an_earlier_round_scores_as_a_run_that_ended_there(sweep):
    common = ATTACKED | {"training.lr_schedule": "constant", "training.lr": 0.05}
    common |= {"evaluation.samples": 24, "server.average": 0.5, "training.epochs": 2}
    sweep(common | {"rounds": 8, "by_round": 1}, "curve.toml")
    sweep(common | {"grid": {"rounds": [1, 4, 7]}})
    curve = [(row["Clean"], row["FGSM"]) for row in raw("curve")]
    assert curve[::3] == [(row["Clean"], row["FGSM"]) for row in raw()]
    assert len(set(curve[::3])) > 1


def test_a_table_keeps_the_rounds_that_another_will_score(sweep, monkeypatch):
    monkeypatch.setattr(work, "_CHEAP_BYTES", 0)
    tables = {"rounds": 4, "table": [{"name": "end"}, {"name": "curve", "by_round": 2}]}
    sweep(tables, only=["table=end"])
    assert [path.name for path in OUT.glob("runs/*/rounds/*")] == ["2.safetensors"]
    before = histories()
    ending = sweep({"rounds": 4, "by_round": 1})
    assert histories() == before
    assert [row["round"] for row in raw()] == ["2", "4"]
    assert "earlier rounds are left out" in ending.tables


def test_rows_outside_only_show_as_not_run_until_they_have_run(sweep):
    table = OUT / "results" / "mine" / "table.md"
    assert "not run" not in sweep(TWO_RATES, only=["lr=0.1"]).tables
    assert table.read_text("utf-8").count("not run") == 1
    sweep(TWO_RATES, only=["lr=0.01"])
    assert "not run" not in table.read_text("utf-8")


def test_no_jobs_at_once_only_writes_the_results():
    assert "not run" in driver.run(plan(TWO_RATES), OUT, 0, None).tables
    assert not (OUT / "runs").exists()


def test_a_failed_run_is_tried_again(sweep, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(work.simulation, "begun", lambda *_: 1 / 0)
        assert [job.failure() for job in sweep({}).failed] == [
            "ZeroDivisionError: division by zero."
        ]
    assert not sweep({}).failed
    assert raw()[0]["status"] == "done"


def test_a_score_that_fails_does_not_fail_the_others_of_its_run(sweep):
    tables = [{"name": "bad", "evaluation.norm": "l2"}, {"name": "good"}]
    (job,) = sweep({"table": tables}).failed
    assert "L2 norm needs an eps" in job.failure()
    assert [row["status"] for row in raw()] == ["failed", "done"]


def test_changed_data_does_not_pass_for_the_old(sweep):
    sweep({})
    first = raw()
    os.utime("blobs.npz", (0, 0))
    assert not sweep({}).failed
    assert raw() == first
    save_data(1)
    (job,) = sweep({}).failed
    assert "the data differs" in job.failure()
    assert [row["status"] for row in raw()] == ["failed"]


def test_results_outlive_their_data(sweep):
    sweep({})
    first = raw()
    Path("blobs.npz").unlink()
    driver.run(plans.plan(study_file.load("mine.toml"), plans.SweepRequest()), OUT, None, None)
    assert raw() == first


def test_runs_share_a_surrogate_and_results_name_no_path(sweep, tmp_path):
    ending = sweep(TWO_RATES | ATTACKED | {"evaluation.surrogate": "cnn"})
    assert len(list(OUT.rglob("model.safetensors"))) == 2 + 1
    assert all(row["FGSM"] and row["FGSM transfer"] for row in raw())
    assert "transfer from cnn;" in ending.tables
    assert not any(str(tmp_path).encode() in each for each in snapshot(OUT / "results").values())


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_process_and_resumes(how, sweep):
    values = {"rounds": 40, "clients": 1}
    with subprocess.Popen([*MUSKOX, "sweep", write(values), "--out", "out"]) as process:
        checkpoint = wait_for(lambda: next(OUT.glob("runs/*/checkpoint.safetensors"), None))
        (worker,) = psutil.Process(process.pid).children()
        worker.suspend()  # or it might finish first
        process.send_signal(how)
        while how == signal.SIGTERM and process.poll() is None:  # `timeout` sends it twice
            time.sleep(0.02)
            process.send_signal(how)
    if how == signal.SIGKILL:
        worker.resume()
    else:
        assert process.returncode == 130
        assert (OUT / "results/mine/index.html").exists()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    # A process shows as a zombie before its last thread has let go of its files.
    with filelock.FileLock(checkpoint.parent / ".lock", timeout=120):
        first = metrics(checkpoint.parent)[0]
    assert next(driver.listing(plan(values), OUT)).startswith("begun")
    assert not sweep(values).failed
    assert metrics(checkpoint.parent)[0] == first
    assert len(metrics(checkpoint.parent)) == 40


def stand_in(monkeypatch, body):
    """A worker that runs `body` on each request, in place of the job."""
    script = f"import os, sys\nfor line in sys.stdin:\n    {body}"
    monkeypatch.setattr(local, "WORKER", [sys.executable, "-u", "-c", script])


def test_a_killed_worker_fails_its_run_and_is_replaced(monkeypatch):
    stand_in(monkeypatch, "os.kill(os.getpid(), 9) if '0.01, seed' in line else print('ended')")
    first, second = local.run(jobs.of_plan(plan(TWO_RATES), SweepFolder(OUT)), 1)
    assert "lack of memory" in first.failure()
    assert second.failure() is None


def test_a_run_that_another_sweep_holds_goes_last():
    first, second = jobs.of_plan(plan(TWO_RATES), SweepFolder(OUT))
    first.begin()
    ended = local.run([first, second], 1)
    with filelock.FileLock(first.run.lock):
        assert next(ended) == second
    assert list(ended) == [first]
    assert not first.pending()


def test_jobs_get_their_share_of_the_cores_and_a_gpu_each(monkeypatch):
    monkeypatch.setattr("muskox.cpu.cores", lambda: 6)
    monkeypatch.setattr("muskox.machine.gpus", lambda: [0, 1])
    stand_in(
        monkeypatch,
        "import glob, time; open(f\"{os.getpid()}-{os.environ['OMP_NUM_THREADS']}.asked\", 'w')"
        ".write(line); [time.sleep(0.01) for _ in iter(lambda: len(glob.glob('*.asked')), 2)]; "
        "print('ended')",
    )
    list(local.run(jobs.of_plan(plan(TWO_RATES | {"device": "auto"}), SweepFolder(OUT)), None))
    asked = {json.loads(path.read_text())[1] for path in Path().glob("*-3.asked")}
    assert asked == {"cuda:0", "cuda:1"}


def test_through_submitit(monkeypatch):
    monkeypatch.setattr(slurm, "_CLUSTER", "local")
    monkeypatch.setattr(slurm, "_SECONDS_BETWEEN_LOOKS", 0.1)
    planned = plan({"grid": {"clients": [1000, 2]}})
    (job,) = driver.run(planned, OUT, None, slurm.options(["time=10"])).failed
    assert "There are 1,000 clients" in job.failure()
    assert [row["status"] for row in raw()] == ["failed", "done"]


def test_a_slurm_job_that_dies_is_a_failed_run(monkeypatch):
    monkeypatch.setattr(slurm, "_CLUSTER", "local")
    monkeypatch.setattr(slurm, "_SECONDS_BETWEEN_LOOKS", 0.1)
    monkeypatch.setattr(slurm, "WORKER", ["false"])
    (job,) = driver.run(plan({}), OUT, None, slurm.options(["time=10"])).failed
    assert "ended before the run did" in job.failure()


def test_what_sbatch_is_asked_for(monkeypatch, tmp_path):
    for name in ("sbatch", "srun"):
        Path(name).write_text('#!/bin/sh\ncp "$1" script; echo "no such partition" >&2; exit 1\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    options = slurm.options(["time=4:00:00", "--partition=big gpu", "cpus_per_task=5"])
    with pytest.raises(MuskoxError, match="Slurm refused the jobs: no such partition"):
        driver.run(plan(TWO_RATES), OUT, 1, options)
    wanted = {"--time=4:00:00", "--partition='big gpu'", "--cpus-per-task=5", "--array=0-1%1"}
    assert wanted <= {
        line.removeprefix("#SBATCH ") for line in Path("script").read_text().splitlines()
    }


def test_slurm_without_a_cluster(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MuskoxError, match="login node"):
        slurm.check()


def test_a_comparison_calls_runs_by_their_rows(sweep):
    grid = {"Rate": {"Slow <b>": {"training.lr": 0.01}, "Fast": {"training.lr": 0.1}}}
    sweep({"grid": grid} | ATTACKED)
    write_report(find_runs([OUT]), Path("both.html"))
    page = Path("both.html").read_text("utf-8")
    assert "Slow &lt;b&gt;, seed 0" in page
    assert "Fast, seed 0" in page


def test_the_scoring_step_can_differ_from_the_training_step(sweep):
    grid = {"evaluation.step": [1e-6, 0.25]}
    scored = {"evaluation.attacks": ["bim"], "evaluation.eps": 1, "rounds": 6}
    timid, bold = sweep({"grid": grid} | scored).rows
    assert timid.done[0].run == bold.done[0].run
    assert timid.figure("BIM").mean == timid.figure("Clean").mean > bold.figure("BIM").mean
