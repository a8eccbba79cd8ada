import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import muskox
from muskox import MuskoxError, MuskoxWarning
from muskox.config import recipes
from muskox.store import tensor_files
from muskox.store.records import RoundMark
from muskox.store.run_folder import RunFolder
from tests.support.common import (
    MUSKOX,
    TINY,
    blobs,
    flags,
    metrics,
    same,
    snapshot,
    weights,
    write_folder,
)

FATCC = {"objective.name": "fatcc", "schedule.sampled": 2, "rounds": 3}


class Crash(BaseException):
    pass


def timeless(run):
    return [line | {"seconds": 0} for line in metrics(run)]


def test_a_crash_at_any_write_resumes_to_the_same_weights(train, tmp_path, monkeypatch):
    whole, fsync = train(FATCC), os.fsync
    for fatal in itertools.count():
        writes, out, left = (
            itertools.count(),
            tmp_path / f"broken-{fatal}",
            tmp_path / f"left-{fatal}",
        )

        def crash(file, writes=writes, fatal=fatal, out=out, left=left):
            if next(writes) == fatal:
                shutil.copytree(out, left)  # what a kill leaves, before any cleaning up
                raise Crash
            fsync(file)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "fsync", crash)
                train(FATCC, out=out)
            break
        except Crash:
            resumed = train(FATCC, out=left)
        assert same(weights(resumed), weights(whole))
        assert timeless(resumed) == timeless(whole)
        assert not list(left.rglob("*.partial"))
    assert fatal > 10


def test_kill_and_ctrl_c_resume_to_the_same_weights(train, tmp_path):
    x, y = blobs(600)
    np.savez(data := tmp_path / "data.npz", x_train=x, y_train=y)
    changes, out = FATCC | {"rounds": 24}, tmp_path / "broken"
    command = [*MUSKOX, "train", "--data", data, "--out", out, *flags(TINY | changes)]
    for sent, status, rounds in ((signal.SIGKILL, -9, 3), (signal.SIGINT, 130, 6)):
        with subprocess.Popen(
            command,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            while len(RunFolder(out).metrics()) < rounds and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(sent)
            said = process.communicate(timeout=60)[1]
        assert process.returncode == status
        assert RunFolder(out).checkpoint().round >= rounds - 1
    assert "Resuming" in said
    assert said.strip().endswith("Run the same command again to carry on.")
    assert same(weights(train(changes, data=data, out=out)), weights(train(changes, data=data)))


def test_a_full_disk_loses_only_the_current_round(train, tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill(line):
        if line["round"] == 2:
            patch.setattr(os, "fsync", no_space)

    with (
        monkeypatch.context() as patch,
        pytest.raises(MuskoxError, match=r"No space left.*Free some space"),
    ):
        train(FATCC, out=tmp_path / "run", on_round=fill)
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"round": 4, "lo')
    trained = []
    resumed = train(FATCC, out=tmp_path / "run", on_round=trained.append)
    assert [line["round"] for line in trained] == [3]
    assert timeless(resumed) == timeless(train(FATCC))


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(train, tmp_path):
    changes = {"training.lr": 300, "training.clip": 0, "training.batch_size": 200, "rounds": 50}
    changes |= {"server.clip": "none"}
    with pytest.raises(MuskoxError, match=r"diverged in round \d+: client \d") as stopped:
        train(changes | {"objective.name": "fedalp"}, out=tmp_path / "run")
    kept = RunFolder(tmp_path / "run").checkpoint()
    assert f"in round {kept.round + 1}:" in str(stopped.value)
    assert all(value.isfinite().all() for value in kept.weights.values())


def test_raising_rounds_carries_on_under_the_longer_schedule(train):
    run, trained = train(), []
    longer = train({"rounds": 4}, out=run.path, on_round=trained.append)
    assert [line["round"] for line in trained] == [3, 4]
    assert trained[0]["lr"] == pytest.approx(metrics(run)[0]["lr"] / 2)
    assert longer.summary["schedule_changes"] == [{"after_round": 2, "from": 2, "to": 4}]


def test_a_runs_own_config_repeats_it(train, tmp_path):
    x, y = blobs()
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y)
    run = train(FATCC, data=tmp_path / "data.npz")
    assert same(weights(muskox.train(run.path / "config.toml", progress=False)), weights(run))


def test_the_default_folder_follows_the_settings_and_the_data(train):
    first = train(out=None).path
    assert train({"rounds": 3, "workers": 1}, out=None).path == first
    assert train({"seed": 1}, out=None).path != first
    assert train(data=blobs(seed=1), out=None).path != first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"changes": {"training.lr": 0.5}}, "training.lr is 0.03 there and 0.5 here"),
        ({"data": blobs(seed=1)}, "the data differs"),
        ({"changes": {"rounds": 1}}, "already finished 2 rounds"),
    ],
)
def test_another_run_in_the_same_folder_is_refused_and_nothing_changes(train, arguments, message):
    run = train()
    before = snapshot(run)
    with pytest.raises(MuskoxError, match=message):
        train(out=run.path, **arguments)
    assert snapshot(run) == before


def test_a_folder_in_use_is_refused(train, tmp_path):
    with pytest.raises(MuskoxError, match="in use"):
        train(out=tmp_path / "run", on_round=lambda _: train(out=tmp_path / "run"))
    assert train(out=tmp_path / "run").summary["rounds"] == 2


def test_a_freshly_mounted_volume_counts_as_empty(train, tmp_path):
    (tmp_path / "volume" / "lost+found").mkdir(parents=True)
    assert train(out=tmp_path / "volume").summary["rounds"] == 2


def test_a_listed_name_starts_no_line_of_its_own(train, tmp_path):
    (tmp_path / "a\nError: b").touch()
    with pytest.raises(MuskoxError, match=r"\(a\\nError: b\)"):
        train(out=tmp_path)


def test_a_folder_of_other_files_is_refused(train, tmp_path):
    (tmp_path / "config.toml").write_text("mine")
    with pytest.raises(MuskoxError, match="holds other files"):
        train(out=tmp_path)
    assert snapshot(tmp_path) == {tmp_path / "config.toml": b"mine"}


def stopped(train, out, changes=FATCC, after=2):
    def stop(line):
        if line["round"] == after:
            raise Crash

    with pytest.raises(Crash):
        train(changes, out=out, on_round=stop)
    return out


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-400] + bytes(400))


@pytest.mark.parametrize("damage", [zero_the_end, lambda path: path.write_bytes(b"cut")])
def test_a_damaged_checkpoint_costs_one_round(train, tmp_path, damage):
    damage(stopped(train, tmp_path / "run") / "checkpoint.safetensors")
    with pytest.warns(MuskoxWarning, match="from the checkpoint before it"):
        resumed = train(FATCC, out=tmp_path / "run")
    whole = train(FATCC)
    assert same(weights(resumed), weights(whole))
    assert timeless(resumed) == timeless(whole)
    assert [path.name for path in whole.path.glob("checkpoint*")] == ["checkpoint.safetensors"]


def test_the_only_checkpoint_is_not_given_up_unasked(train, tmp_path):
    zero_the_end(stopped(train, tmp_path / "run", after=1) / "checkpoint.safetensors")
    with pytest.raises(MuskoxError, match=r"checksum.*delete it to train again"):
        train(FATCC, out=tmp_path / "run")


@given(st.data())
def test_any_changed_byte_of_a_tensor_file_is_noticed_or_changes_nothing(tmp_path, data):
    tensors, path = {"a": torch.arange(6.0), "b": torch.tensor(3)}, tmp_path / "file"
    content = bytearray(tensor_files.encode(tensors, RoundMark(round=7)))
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    with suppress(MuskoxError):
        found, mark = tensor_files.read(path, RoundMark)
        assert same(found, tensors)
        assert mark.round == 7


@pytest.mark.filterwarnings("ignore:.*The finished model is intact")
@pytest.mark.parametrize("loss", [Path.unlink, zero_the_end])
def test_a_finished_run_outlives_its_checkpoint(train, loss):
    run, rounds = train(FATCC), []
    before = weights(run), metrics(run)
    loss(run.path / "checkpoint.safetensors")
    assert train(FATCC, out=run.path, on_round=rounds.append).summary == run.summary
    assert (rounds, metrics(run)) == ([], before[1])
    with pytest.raises(MuskoxError, match=r"round 3 is intact.*model\.start"):
        train(FATCC | {"rounds": 4}, out=run.path)
    assert same(weights(run), before[0])


def test_a_damaged_model_is_never_loaded_and_is_written_again_from_the_checkpoint(train):
    run = train()
    before = {name: value.clone() for name, value in weights(run).items()}
    zero_the_end(run.path / "model.safetensors")
    with pytest.raises(MuskoxError, match="checksum"):
        muskox.load_model(run)
    assert same(weights(train(out=run.path)), before)


def test_the_backend_and_settings_without_effect_may_change_on_a_resume(train):
    run, rounds = train(out=None), []
    again = train({"rounds": 3, "backend": "eager"}, out=None, on_round=rounds.append)
    assert (again.path, len(rounds)) == (run.path, 1)
    assert train({"rounds": 3, "objective.alpha": 3}, out=run.path).clean == again.clean


@pytest.mark.parametrize(
    ("content", "message"),
    [({"format": 99}, r"format 99.*Upgrade"), ({"format": 1}, "is not as muskox wrote it")],
)
def test_newer_and_incomplete_files_are_named(train, content, message):
    run = train()
    (run.path / "run.json").write_text(json.dumps(content))
    with pytest.raises(MuskoxError, match=message):
        train(out=run.path)


def test_a_damaged_checkpoint_never_takes_the_place_of_the_sound_one(train, tmp_path, monkeypatch):
    run = stopped(train, tmp_path / "run")
    zero_the_end(run / "checkpoint.safetensors")
    replace = Path.replace

    def failing(source, target):
        if Path(target).name == "checkpoint.safetensors":
            raise OSError(28, "No space left on device")
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", failing)
        with pytest.warns(MuskoxWarning), pytest.raises(MuskoxError):
            train(FATCC, out=run)
    assert same(weights(train(FATCC, out=run)), weights(train(FATCC)))


def test_a_start_that_has_changed_is_another_run(train, tmp_path):
    train(out="base")
    train({"model.start": "base"}, out="tuned")
    shutil.rmtree("base")
    train({"model.start": "base"}, out="tuned")
    train({"seed": 5}, out="base")
    with pytest.raises(MuskoxError, match=r"model\.start now holds other weights"):
        train({"model.start": "base"}, out="tuned")


def test_a_resume_needs_only_the_folder(train, capsys):
    whole = train({"rounds": 3, "training.lr": 0.01}, data=write_folder("d"))

    def stop(line):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train({"rounds": 3, "training.lr": 0.01}, data="d", out="a", on_round=stop)
    assert same(weights(muskox.train(out="a")), weights(whole))
    assert "keeps the settings that it began with" in capsys.readouterr().err


def test_a_stored_run_outlives_a_change_of_its_preset(train, monkeypatch):
    presets = shutil.copytree(recipes._PRESETS, Path("presets").resolve())
    monkeypatch.setattr(recipes, "_PRESETS", presets)
    (presets / "mine.toml").write_text("training.clip = 0.5")
    whole, half = train({"rounds": 3}, "mine"), train({"rounds": 3}, "mine")
    (half.path / "checkpoint.safetensors").unlink()
    (half.path / "model.safetensors").unlink()
    (presets / "mine.toml").write_text("training.clip = 0.01\ntraining.lr = 0.5")
    assert same(weights(train({"rounds": 3}, "mine", out=half.path)), weights(whole))
    assert not same(weights(train({"rounds": 3}, "mine")), weights(whole))


def test_another_preset_is_another_run(train):
    run = train({"data.share": 1}, "robust-fashion-slow-link")
    with pytest.raises(MuskoxError, match="the preset is robust-fashion-slow-link there"):
        train({"data.share": 1}, "private-fashion", out=run.path)


def test_the_plain_command_does_not_stop_at_an_earlier_trial_of_fewer_rounds(train):
    plain = {key: value for key, value in TINY.items() if key != "rounds"}
    trial = muskox.train(data=blobs(), settings=plain | {"rounds": 1})
    whole = muskox.train(data=blobs(), settings=plain)
    assert (whole.path, whole.summary["rounds"]) == (trial.path, 30)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"attack.name": "fgsm"}, {"attack.steps": 7}),
        ({"data.split": "iid"}, {"data.dirichlet": 0.1}),
        ({"training.lr": 0.001}, {"training.lr": "auto"}),
    ],
)
def test_a_setting_that_would_change_a_new_run_is_not_passed_over(train, first, then):
    run = train(first)
    before = snapshot(run)
    with pytest.raises(MuskoxError, match=f"different run: {next(iter(then))} is"):
        train(then, out=run.path)
    assert snapshot(run) == before


def test_a_file_that_leaves_settings_on_auto_resumes_its_run_and_so_does_its_config(train):
    Path("mine.toml").write_text(recipes.to_toml(recipes.load()))
    run = train(None, "mine.toml")
    assert train({"rounds": 3}, run.path / "config.toml", out=run.path).summary["rounds"] == 3
    assert train({"rounds": 4}, "mine.toml", out=run.path).summary["rounds"] == 4


def test_a_private_preset_does_not_go_on_with_a_run_that_had_no_privacy(train):
    run = train({"privacy.epsilon": None}, "private-fashion")
    with pytest.raises(MuskoxError, match=r"privacy\.epsilon is none there and 8"):
        train({"rounds": 3}, "private-fashion", out=run.path)


def test_a_preset_claims_a_run_of_format_1_only_if_all_of_it_fits(train):
    def as_format_1(run):
        record = json.loads((run.path / "run.json").read_text())
        del record["preset"], record["typed"]
        record["settings"]["edition"] = 2
        (run.path / "run.json").write_text(json.dumps(record | {"format": 1}))
        return run.path

    whole = {"data.share": 1}
    own, other = as_format_1(train(whole, "robust-mnist")), as_format_1(train(whole))
    assert train(whole | {"rounds": 3}, "robust-mnist", out=own).summary["rounds"] == 3
    with pytest.raises(MuskoxError, match=r"training\.warp is 0\.0 there"):
        train(whole, "robust-mnist", out=other)


def test_scoring_that_is_no_longer_typed_is_kept_and_named(train, capsys):
    run = train({"evaluation.on": "validation"})
    assert train(out=run.path, progress=True).summary["evaluation"]["on"] == "validation"
    assert "began with: evaluation.on=validation." in capsys.readouterr().err
