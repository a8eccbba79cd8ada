import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from muskox.methods import schedules
from muskox.store.run_folder import RunFolder
from muskox.training.client.batches import shuffled_batches
from tests.support.common import blobs, make_job, metrics, resolved

FLATS = {"schedule.sampled": 4, "schedule.n_a": 1, "schedule.abr": 0.5}


def rounds(changes, count=40):
    settings = resolved(changes)
    return [schedules.plan(settings, round_) for round_ in range(1, count + 1)]


def marked(tasks, field="adversarial_ratio"):
    return frozenset(task.client for task in tasks if getattr(task, field))


def test_method_one_draws_from_each_rounds_clients():
    planned = rounds(FLATS)
    assert all(len({task.client for task in tasks}) == 4 for tasks in planned)
    assert set(map(marked, planned)) == {frozenset([client]) for client in range(5)}


def test_method_two_draws_once_so_a_round_may_have_none():
    assert sorted(map(len, set(map(marked, rounds(FLATS | {"schedule.method": "II"}))))) == [0, 1]


@pytest.mark.parametrize("redraw", [False, True])
def test_corruption_hits_two_clients(redraw):
    planned = rounds({"corruption.kind": "dark", "corruption.redraw": redraw})
    hit = {marked(tasks, "corrupted") for tasks in planned}
    assert {len(clients) for clients in hit} == {2}
    assert (len(hit) > 1) == redraw


def test_the_rate_follows_a_cosine_and_eps_ramps_up():
    first = [tasks[0] for tasks in rounds({"rounds": 4, "attack.ramp": 2}, 4)]
    assert [task.lr for task in first] == pytest.approx([0.1, 0.085355, 0.05, 0.014645], abs=1e-6)
    assert [task.eps_scale for task in first] == [0.5, 1, 1, 1]


def test_abr_attacks_the_last_batches_or_a_part_of_each():
    assert schedules.attacked_counts([8, 8, 8, 4], 0.5, "batches") == [0, 0, 8, 4]
    assert schedules.attacked_counts([8, 8, 8, 4], 0.25, "images") == [2, 2, 2, 1]
    assert schedules.attacked_counts([8, 4], 0, "batches") == [0, 0]


@given(st.integers(1, 500), st.integers(2, 70))
def test_batches_hold_every_image_and_none_holds_one_alone(images, size):
    sizes = schedules.batch_sizes(images, size)
    assert sum(sizes) == images
    assert max(sizes) <= size + 1
    assert min(sizes) > 1 or images == 1


@given(st.integers(1, 500), st.integers(8, 70))
def test_a_model_with_batchnorm_gets_no_batch_of_a_few_images(images, size):
    network = nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(256, 3))
    job, _ = make_job({"training.batch_size": size}, model=network)
    sizes = job.batch_sizes(images)
    assert sum(sizes) == images
    assert min(sizes) >= min(8, images)
    assert max(sizes) < size + 8


@pytest.mark.parametrize(("mode", "reached"), [("batches", 16 / 32), ("images", 0.375)])
def test_the_share_that_was_reached_is_logged(train, mode, reached):
    changes = {"data.split": "iid", "data.validation": 0, "schedule.n_a": 1, "schedule.abr": 0.4}
    line = metrics(train(changes | {"schedule.abr_mode": mode}))[0]
    assert sorted(client["attacked"] for client in line["clients"]) == [0, 0, reached]
    assert line["attacked"] == pytest.approx(reached / 3)


def test_step_decay_falls_to_a_tenth_at_each_milestone():
    settings = resolved({"rounds": 8, "training.lr_schedule": "step", "training.lr": 1})
    rates = [schedules.learning_rate(settings, round_) for round_ in range(1, 9)]
    assert rates == pytest.approx([1] * 4 + [0.1] * 2 + [0.01] * 2)


@given(st.integers(1, 12), st.integers(1, 16))
def test_local_steps_are_the_same_for_every_client_and_go_through_its_images_evenly(steps, batch):
    changes = {"training.steps": steps, "training.batch_size": batch, "training.shift": 0}
    job, _ = make_job(changes, data=blobs(48))
    for task in schedules.plan(job.settings, 1):
        images = [each.x for each in shuffled_batches(job, task)]
        assert len(images) == job.steps(task) == steps
        counts = torch.cat(images).unique(dim=0, return_counts=True)[1]
        assert counts.max() - counts.min() <= 1
        assert counts.max() == 1 or len(counts) == len(job.shard(task))


@pytest.mark.parametrize("typed", [{"attack.ramp": "auto"}, {"attack.ramp": 10}])
def test_a_short_run_reaches_the_eps_that_it_announces_and_resumes(train, typed):
    for _ in range(2):
        run = train(typed, out="run")
    settings = RunFolder(run.path).record().settings
    assert [schedules.plan(settings, round_)[0].eps_scale for round_ in (1, 2)] == [1, 1]
