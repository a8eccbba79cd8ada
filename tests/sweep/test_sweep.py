"""`muskox sweep` on tiny real runs."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import psutil
import pytest

import muskox
from muskox.report.writer import find_runs, write_report
from muskox.sweep import runner
from muskox.sweep.execute import training
from muskox.sweep.spec import plans, study_file
from tests.support.common import MUSKOX, TINY, metrics, snapshot
from tests.support.faces_support import command
from tests.support.sweeps import (
    ATTACKED,
    OUT,
    TWO_RATES,
    plan,
    read_histories,
    read_runs,
    save_data,
    write_sweep,
)


def test_the_command_carries_on_past_a_failure_and_reports_it(capsys):
    file = write_sweep({"grid": {"clients": [1000, 2]}})
    Path("random.py").write_text("raise SystemExit('a file of the user was imported')")
    # A script with no main guard. Like the installed command, it has no working folder on its path.
    Path("bin").mkdir()
    Path("bin/start.py").write_text("from muskox.cli.main import main; main()")
    done = subprocess.run(
        [sys.executable, "bin/start.py", "sweep", file, "--out", "out", "--jobs", "1"],
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    Path("random.py").unlink()
    assert done.returncode == 1, done.stderr
    assert "Failed: 1000, seed 0. There are 1,000 clients but only" in done.stderr
    assert not any(word in done.stderr for word in ("Traceback", "imported", "Warning"))
    assert [row["status"] for row in read_runs()] == ["failed", "done"]
    assert (OUT / "results/mine/table.md").read_text("utf-8") in done.stdout
    assert (OUT / "results/mine/plots/table-1.svg").stat().st_size
    logs = {path.read_text().splitlines()[0] for path in OUT.glob("logs/*.log")}
    assert logs == {f"== {clients}, seed 0" for clients in (1000, 2)}
    listed = command(capsys, "sweep", file, "--out", "out", "--list").out.splitlines()
    assert [line.split()[0] for line in listed] == ["failed", "done", "2"]


def test_listing_writes_nothing_and_the_studies_need_no_pytorch(capsys):
    script = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); "
    command_line = [sys.executable, "-c", script + "import muskox.__main__", "sweep", "--list"]
    assert subprocess.check_output(command_line, text=True).splitlines()[-1] == "False"
    listed = command(capsys, "sweep", "fatcc-table2", "--out", "out", "--list").out.splitlines()
    assert listed[-1] == "9 runs fill 9 places in the tables, and 0 are done."
    assert not OUT.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hostile"], "--out DIR"),
        (["fatcc-tabel4", "--out", "out"], "Did you mean 'fatcc-table4'"),
        (["robust-faces", "--out", "out"], "--data PATH"),
        (["robust-faces", "--out", "out", "--data", "nowhere"], "nowhere does not exist"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert message in command(capsys, "sweep", *arguments, status=2).err
    assert not OUT.exists()


def test_a_run_of_a_sweep_is_the_run_that_train_makes(sweep):
    sweep(ATTACKED | {"seeds": [3]})
    alone = muskox.train(data="blobs.npz", settings=TINY | ATTACKED | {"seed": 3}, progress=False)
    (row,) = read_runs()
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
    assert read_runs("other")[0]["run"] == read_runs()[1]["run"]


def test_other_evaluation_settings_score_again_without_training(sweep):
    sweep(ATTACKED | {"rounds": 3})
    before = read_histories()
    result = sweep(
        ATTACKED | {"rounds": 3}, changes={"evaluation.samples": 5, "evaluation.last": 3}
    )
    assert read_histories() == before
    assert [(row["round"], row["samples"]) for row in read_runs()] == [
        ("1", "5"),
        ("2", "5"),
        ("3", "5"),
    ]
    assert "--set evaluation.samples=5" in result.tables


def test_an_earlier_round_scores_as_a_run_that_ended_there(sweep):
    common = ATTACKED | {"training.lr_schedule": "constant", "training.lr": 0.05}
    common |= {"evaluation.samples": 24, "server.average": 0.5, "training.epochs": 2}
    sweep(common | {"rounds": 8, "by_round": 1}, "curve.toml")
    sweep(common | {"grid": {"rounds": [1, 4, 7]}})
    curve = [(row["Clean"], row["FGSM"]) for row in read_runs("curve")]
    assert curve[::3] == [(row["Clean"], row["FGSM"]) for row in read_runs()]
    assert len(set(curve[::3])) > 1


def test_a_table_keeps_the_rounds_that_another_will_score(sweep, monkeypatch):
    monkeypatch.setattr(training, "_CHEAP_BYTES", 0)
    tables = {"rounds": 4, "table": [{"name": "end"}, {"name": "curve", "by_round": 2}]}
    sweep(tables, only=["table=end"])
    assert [path.name for path in OUT.glob("runs/*/rounds/*")] == ["2.safetensors"]
    before = read_histories()
    result = sweep({"rounds": 4, "by_round": 1})
    assert read_histories() == before
    assert [row["round"] for row in read_runs()] == ["2", "4"]
    assert "earlier rounds are left out" in result.tables


def test_rows_outside_only_show_as_not_run_until_they_have_run(sweep):
    table = OUT / "results" / "mine" / "table.md"
    assert "not run" not in sweep(TWO_RATES, only=["lr=0.1"]).tables
    assert table.read_text("utf-8").count("not run") == 1
    sweep(TWO_RATES, only=["lr=0.01"])
    assert "not run" not in table.read_text("utf-8")


def test_no_jobs_at_once_only_writes_the_results():
    assert "not run" in runner.run(plan(TWO_RATES), OUT, 0).tables
    assert not (OUT / "runs").exists()


def test_a_failed_run_is_tried_again(sweep, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(training.simulation, "start", lambda *_: 1 / 0)
        assert [job.failure() for job in sweep({}).failed] == [
            "ZeroDivisionError: division by zero."
        ]
    assert not sweep({}).failed
    assert read_runs()[0]["status"] == "done"


def test_a_score_that_fails_does_not_fail_the_others_of_its_run(sweep):
    tables = [{"name": "bad", "evaluation.norm": "l2"}, {"name": "good"}]
    (job,) = sweep({"table": tables}).failed
    assert "L2 norm needs an eps" in job.failure()
    assert [row["status"] for row in read_runs()] == ["failed", "done"]


def test_changed_data_does_not_pass_for_the_old(sweep):
    sweep({})
    first = read_runs()
    os.utime("blobs.npz", (0, 0))
    assert not sweep({}).failed
    assert read_runs() == first
    save_data(1)
    (job,) = sweep({}).failed
    assert "the data differs" in job.failure()
    assert [row["status"] for row in read_runs()] == ["failed"]


def test_results_outlive_their_data(sweep):
    sweep({})
    first = read_runs()
    Path("blobs.npz").unlink()
    runner.run(plans.plan(study_file.load("mine.toml"), plans.SweepRequest()), OUT)
    assert read_runs() == first


def test_runs_share_a_surrogate_and_results_name_no_path(sweep, tmp_path):
    result = sweep(TWO_RATES | ATTACKED | {"evaluation.surrogate": "cnn"})
    assert len(list(OUT.rglob("model.safetensors"))) == 2 + 1
    assert all(row["FGSM"] and row["FGSM transfer"] for row in read_runs())
    assert "transfer from cnn;" in result.tables
    assert not any(str(tmp_path).encode() in each for each in snapshot(OUT / "results").values())


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_process_and_resumes(how, sweep):
    values = {"rounds": 20, "clients": 1}
    arguments = [*MUSKOX, "sweep", write_sweep(values), "--out", "out"]
    with subprocess.Popen(arguments, start_new_session=True) as process:
        checkpoint = wait_for(lambda: next(OUT.glob("runs/*/checkpoint.safetensors"), None))
        children = psutil.Process(process.pid).children()
        (worker,) = (each for each in children if "resource_tracker" not in each.cmdline()[-1])
        worker.suspend()  # or it might finish first
        (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)  # as a terminal does
        while how == signal.SIGTERM and process.poll() is None:  # `timeout` sends it twice
            time.sleep(0.02)
            process.send_signal(how)
    if how == signal.SIGKILL:
        worker.resume()
    else:
        assert process.returncode == 130
        assert (OUT / "results/mine/index.html").exists()
    wait_for(lambda: all(map(has_ended, children)))
    # A process shows as a zombie before its last thread has let go of its files.
    with filelock.FileLock(checkpoint.parent / ".lock", timeout=120):
        first = metrics(checkpoint.parent)[0]
    assert next(runner.list_runs(plan(values), OUT)).startswith("begun")
    assert not sweep(values).failed
    assert metrics(checkpoint.parent)[0] == first
    assert len(metrics(checkpoint.parent)) == 20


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
    assert timid.estimate("BIM").mean == timid.estimate("Clean").mean > bold.estimate("BIM").mean
