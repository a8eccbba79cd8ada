"""The methods beyond the two papers, in a real client step."""

import pytest
import torch
from torch import tensor

from muskox import MuskoxWarning
from muskox.training.client.trainer import Trainer
from tests.support.common import RULES, attacked, make_job, metrics, same, weights


def test_nfgsm_adds_twice_eps_of_noise_and_does_not_project():
    found = attacked(
        "nfgsm", torch.sum, tensor([0.5, 0.5, 0.9]), tensor([1.0, -1.0, 1.0]), step=0.1
    )
    assert found.tolist() == pytest.approx([0.8, 0.4, 1])


def test_occlusion_repaints_the_rectangle_that_matters_most():
    slope = torch.full((1, 1, 8, 12), 0.01)
    slope[..., 5:7, 2:5] = -1
    sizes = {"attack.patch": 0.25, "step": 0.25, "steps": 2}
    x = torch.full_like(slope, 0.8)
    found = attacked("occlusion", lambda z: (z * slope).sum(), x, x, **sizes)
    assert torch.equal(found, torch.where(slope < 0, 0, x))


def test_calfat_adds_the_prior_once_whatever_objective_prior_says(train):
    runs = [train({"objective.name": "calfat", "objective.prior": flag}) for flag in (True, False)]
    assert same(*map(weights, runs))


@pytest.mark.parametrize("attack", ["fgsm", "bim"])
def test_an_attack_on_a_divergence_leaves_the_clean_image(attack):
    job, _ = make_job({"objective.name": "fedtrades", "attack.name": attack, "attack.eps": 0.3})
    x, y = job.shards[0].batch(slice(8), job.device)
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    assert Trainer(job, tuned=False).step(x, y, noise, len(x))["divergence"] > 1e-7


def test_fedprox_is_half_mu_times_the_squared_distance_from_the_global_weights():
    job, _ = make_job({"objective.proximal": 3})
    x, y = job.shards[0].batch(slice(8), job.device)
    trainer = Trainer(job, tuned=False)
    trainer.model.network.fc3.bias.data += 2
    assert trainer.step(x, y, x, 0)["proximal"].item() == pytest.approx(3 / 2 * 3 * 2**2)


def test_fedprox_pulls_towards_each_rounds_own_start(train):
    changes = {"objective.proximal": 1, "training.batch_size": 200, "training.lr": 0.5}
    assert [line["proximal"] for line in metrics(train(changes))] == [0, 0]
    assert metrics(train({"objective.proximal": 1}))[1]["proximal"] > 0


@pytest.mark.parametrize("aggregator", RULES)
def test_the_servers_own_state_survives_a_resume(train, tmp_path, aggregator):
    changes = {"rounds": 3, "server.momentum": 0.5, "server.average": 0.5}
    changes |= {"server.aggregator": aggregator, "objective.name": "fst", "training.steps": 1}

    def stop(line):
        if line["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(changes, out=tmp_path / "broken", on_round=stop)
    assert same(weights(train(changes, out=tmp_path / "broken")), weights(train(changes)))


def test_the_saved_model_is_the_average(train):
    changes = {"training.lr_schedule": "constant"}
    first, second = (weights(train(changes | {"rounds": rounds})) for rounds in (1, 2))
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    torch.testing.assert_close(weights(train(changes | {"server.average": 0.9})), mean)


def test_earlier_rounds_score_as_shorter_runs_do(train):
    changes = {"training.lr_schedule": "constant", "training.lr": 0.1}
    changes |= {"evaluation.attacks": "fgsm"}
    short = train(changes | {"rounds": 2})
    (earlier,) = train(changes | {"rounds": 3, "evaluation.last": 2}).summary["earlier_rounds"]
    assert (earlier["round"], earlier["clean"], earlier["robust"]) == (2, short.clean, short.robust)


def test_rounds_that_were_not_kept_are_reported(train):
    with pytest.warns(MuskoxWarning, match="only 1 of its rounds"):
        train({"evaluation.last": 2}, out=train().path)
