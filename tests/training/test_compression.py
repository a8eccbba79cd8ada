"""`server.compress`: what it sends, what it loses, and that a federation does as its simulation."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from muskox.federation.protocol import downloads, messages
from muskox.state import BOUND, Update, size
from muskox.store.run_folder import RunFolder
from muskox.training.codecs import steps
from muskox.training.codecs.chain import Chain
from muskox.training.codecs.change import Scales, Sum
from tests.support.common import make_job, metrics, same, weights
from tests.support.federation_sites import DEFAULT, FOUR, MASKED, simulated, stage_of

WIDE = {"model.widths": [4, 8, 128, 128]}
ON = WIDE | {"server.compress": True}


def send(job, state, moves, *, is_masked=False):
    """The mean that the server decodes, as a share of error, and the state that follows."""
    name = max(job.compressed, key=lambda name: job.compressed[name].numel())
    scales = Scales(most_examples=1, shares=len(moves), clients=len(moves))
    chain, start = Chain(job, state, scales, is_masked=is_masked), state.weights[name]
    ends = (state.weights | {name: start + move} for move in moves)
    sent = (Update(client=n, examples=1, steps=1, weights=w, stats={}) for n, w in enumerate(ends))
    total = chain.decode(Sum(map(chain.encode, sent)).finish())
    error = total.end[name] - start - moves.mean(0)
    return error.norm() / moves.mean(0).norm(), replace(state, pooled=total.pooled)


def draw(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))) / 100


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(("clients", "alike"), [(2, 1), (2, 0), (8, 0), (9, 1), (256, 0)])
def test_the_mean_survives_whether_clients_agree_or_not(clients, alike, is_masked):
    job, state = make_job(ON | {"server.clip": "none"})
    moves = draw(clients, 128, 128).lerp(draw(1, 128, 128), alike)
    _, state = send(job, state, moves)
    assert 0 < send(job, state, moves, is_masked=is_masked)[0] < 0.1


def test_a_block_that_grows_is_cut_for_one_round_and_does_not_wrap_around():
    job, state = make_job(ON | {"server.clip": "none"})
    _, state = send(job, state, moves := draw(3, 128, 128))
    error, state = send(job, state, 15 * moves)
    assert error == pytest.approx(0.9, abs=0.01)
    assert send(job, state, 15 * moves)[0] < 0.05


def test_under_muon_a_gradients_strong_directions_do_not_drown_its_weak_ones():
    moves, errors = draw(5, 128, 128) + 3000 * draw(5, 128, 1) * draw(1, 128), {}
    for optimizer in ("sgd", "muon"):
        job, state = make_job(ON | {"server.clip": "none", "training.optimizer": optimizer})
        for _ in range(6):
            errors[optimizer], state = send(job, state, moves)
    assert errors["muon"] < errors["sgd"] / 5


def test_the_rounding_of_the_servers_steps_does_not_add_up():
    job, state = make_job(ON)
    name, found = max(job.compressed), []
    wanted = state.weights | {name: state.weights[name] + draw(*state.weights[name].shape)}
    for round_ in range(100):
        step = steps.encode(job, replace(state, round=round_), wanted)[name]
        found.append(steps.apply(state.weights[name], step) - wanted[name])
    assert step.nbytes < wanted[name].nbytes / 7
    assert torch.stack(found).mean(0).norm() < found[0].norm() / 8 < 0.2 * 1.28 / 8


def test_a_step_travels_in_fewer_bytes_and_loses_nothing():
    job, state = make_job(ON | {"model.widths": [4, 8, 512, 512]})
    taken = steps.encode(job, state, {k: v + draw(*v.shape) for k, v in state.weights.items()})
    coded = steps.compress(taken)
    assert same(steps.expand(coded, taken), taken)
    assert coded.nbytes < 0.9 * size(taken)
    fewer = {max(taken): taken[max(taken)]}
    for wrong, like in [(coded[:-9], taken), (coded, fewer), (steps.compress(fewer), taken)]:
        with pytest.raises(ValueError, match="no steps of this model"):
            steps.expand(wrong, like)


def test_a_large_figure_is_sent_only_when_it_has_changed():
    job, state = make_job(ON)
    before = replace(state, pooled={"kept": draw(200, 200), "new": draw(2000)})
    taken = steps.encode(job, before, before.weights)
    after = replace(before, pooled=before.pooled | {"new": -draw(2000)})
    sender, (old, new) = downloads.Sender(), (downloads.Receiver(taken) for _ in range(2))

    def receive(receiver, state, is_whole):
        sent = defaultdict(dict, messages.unpack(sender.pack(state)(is_whole)))
        return [*sent["pooled"]], receiver.complete(sent)[1]

    receive(old, before, True)
    receive(new, replace(before, pooled={"kept": -draw(200, 200)}), True)
    sender.follow(before, taken)
    names, pooled = receive(old, after, False)
    assert names == ["new"]
    assert same(pooled, after.pooled)
    with pytest.raises(downloads.LackingError):
        receive(new, after, False)


@pytest.mark.parametrize("bound", [1.0, 1e4])
def test_under_a_bound_the_strong_directions_take_32_bits_and_do_not_wrap_around(bound):
    job, state = make_job(ON | {"training.optimizer": "muon"})
    moves = torch.zeros(1, 128, 128)
    moves[0, 0, 0] = 0.99 * bound  # all along the first basis
    _, state = send(job, state, moves)
    state = replace(state, pooled=state.pooled | {BOUND: torch.tensor([bound, 1.0])})
    assert send(job, state, moves, is_masked=True)[0] < 1e-3
    update = Update(client=0, examples=1, steps=1, weights=state.weights, stats={})
    words = Chain(job, state, Scales(most_examples=1), is_masked=True).encode(update).sums
    assert words["strong"].dtype == torch.int32


@pytest.mark.parametrize(("optimizer", "nearer"), [("sgd", 5), ("muon", 1.5)])
def test_a_federation_sends_a_quarter_unasked_and_ends_as_its_simulation(
    four, capsys, optimizer, nearer
):
    """Muon magnifies the rounding of masked words, which a simulation lacks."""
    asked = DEFAULT | MASKED | WIDE | {"training.optimizer": optimizer, "training.steps": 2}
    four.serve(asked)
    assert "for a client in all" in capsys.readouterr().err
    sizes = [
        len(request.tensors) + len(reply.tensors)
        for request, reply in zip(four.sent, four.replied, strict=True)
        if stage_of(request.header)[0] == "train"
    ]
    rest = 2 * sum(each.nbytes for each in weights("run").values() if each.numel() < 4096)
    assert sizes[-1] - rest < 0.35 * (sizes[0] - rest)
    assert all(same(weights(f"at-{site}"), weights("run")) for site in FOUR)

    plain, alike = (simulated("sites", asked | on, name) for name, on in [("a", {}), ("b", ON)])
    ours = torch.cat([each.flatten() for each in weights("run").values()])
    apart = [
        (ours - torch.cat([each.flatten() for each in weights(run).values()])).abs().mean()
        for run in (plain, alike)
    ]
    assert apart[1] < apart[0] / nearer


def test_a_site_that_lacks_the_last_weights_gets_them_whole(four):
    def restart(site, request, reply):
        if (site, *stage_of(request.header)) == ("east", "unmask", 2):
            four.join("east")
        return reply

    four.meddle = restart
    four.serve(DEFAULT | MASKED | WIDE | {"rounds": 3, "training.steps": 1})
    assert sum(reply is not None and b"lacking" in reply.header for reply in four.replied) == 1
    assert [len(line["clients"]) for line in metrics("run")] == [4, 4, 4]
    assert same(weights("at-east"), weights("run"))


def test_a_compressed_run_resumes_to_the_same_weights(train):
    asked = ON | {"training.lr_schedule": "constant", "attack.ramp": 1}
    train(asked | {"rounds": 2}, out="parts")
    assert same(*(weights(train(asked | {"rounds": 3}, out=out)) for out in ("parts", "whole")))


@pytest.mark.filterwarnings("ignore::muskox.MuskoxWarning")
@pytest.mark.parametrize(("is_useless", "share"), [(False, None), (True, 1 / 8)])
def test_sites_follow_a_run_that_checks_its_eps(four, monkeypatch, is_useless, share):
    """The checks begin late, and end once two have passed or go back to the first weights."""
    monkeypatch.setattr("muskox.training.measurements.eps_check.is_useless", lambda *_: is_useless)
    asked = {"rounds": 32, "attack.lower": True, "attack.ramp": 9, "training.optimizer": "muon"}
    four.serve(DEFAULT | MASKED | WIDE | asked | {"evaluation.suite": "none"})
    lowered = RunFolder(Path("run")).record().lowered
    assert (lowered and lowered.share) == share
    assert all(same(weights(f"at-{site}"), weights("run")) for site in FOUR)
