"""Masked sums under an honest coordinator: what it gets, and what faults they outlive."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import muskox
from muskox import MuskoxError, MuskoxWarning
from muskox.config.settings import PrivacySettings
from muskox.federation.coordinator import site_pool
from muskox.federation.protocol import messages
from muskox.federation.site.policy import Policy
from muskox.federation.site.site_run import SiteRun
from muskox.federation.transport.interface import Lost, Packet
from muskox.privacy.secure_aggregation import ROWS, primitives, quorum, rules
from muskox.state import Update
from muskox.store.run_folder import RunFolder
from muskox.training.codecs.chain import Chain
from muskox.training.codecs.change import Scales
from muskox.training.codecs.fixed_point import FixedPoint, from_words, to_words
from tests.support.common import make_job, metrics, snapshot, weights, write_folder
from tests.support.federation_sites import (
    CLASSES,
    DEFAULT,
    FOUR,
    MASKED,
    Killed,
    simulated,
    stage_of,
    write_sites,
)
from tests.support.memory_transport import StillWaitingError

STAGES = ("advertise", "distribute", "train", "confirm", "unmask")
FATCC = DEFAULT | {"objective.name": "fatcc", "objective.alpha": 2}
SCORED = {"evaluation.attacks": "fgsm", "evaluation.every": 1, "data.validation": 0.2}


def far(first, second):
    return max((first[name].double() - second[name]).abs().max() for name in first)


def lose_north(network, stage):
    """After that stage of round 1. It is then revoked, or it would be owed the final model."""

    def meddle(site, request, reply):
        if (site, *stage_of(request.header)) == ("north", stage, 1):
            network.leave("north")
        if stage_of(request.header)[0] == "finish" and "north" not in network.online:
            network.invited = [each for each in network.invited if each != "north"]
        return reply

    network.meddle = meddle


@pytest.fixture
def updates(monkeypatch):
    """Each client's last change in each round, before it was masked."""
    found, encode = {}, Chain.encode

    def encoding(chain, update):
        *clear, last = chain._codecs
        if isinstance(last, FixedPoint) and chain._job.shards:  # the coordinator encodes a blank
            change = chain.weigh(update)
            found[chain._state.round + 1, update.client] = clear[0].encode(change)
        return encode(chain, update)

    monkeypatch.setattr(Chain, "encode", encoding)
    return found


def assert_each_round_is_the_mean_of_its_sites(updates, rounds):
    folder, lines = RunFolder(Path("run")), metrics("run")
    assert [line["round"] for line in lines] == [*range(1, rounds + 1)]
    for line in lines:
        changes = [updates[line["round"], row["client"]] for row in line["clients"]]
        total = sum(change.share for change in changes)
        mean = {k: sum(t.share * t.end[k] for t in changes) / total for k in changes[0].end}
        assert far(folder.kept_round(line["round"]) or weights("run"), mean) < 1e-6


def looks_like_noise(packet):
    """Its bytes are uniform, and neighbouring words are unrelated."""
    content = np.frombuffer(
        packet.tensors[8 + int.from_bytes(packet.tensors[:8], "little") :], "u1"
    )
    words = content[: len(content) // 4 * 4].view("<u4") / 2**32
    chances = (
        stats.chisquare(np.bincount(content, minlength=256)).pvalue,
        stats.kstest(words, "uniform").pvalue,
        stats.pearsonr(words[1:], words[:-1]).pvalue,
    )
    return min(chances) > 1e-9


@pytest.mark.parametrize(
    "plain",
    [
        FATCC,
        DEFAULT | {"server.aggregator": "fednova"},
        DEFAULT | {"model.head": "cosine"},
    ],
    ids=["prototypes", "a rule's own sums", "BatchNorm"],
)
def test_a_masked_round_gives_the_plain_ones_result(four, plain):
    summary = four.serve(plain | {"rounds": 1})
    simulated("sites", plain | {"rounds": 1}, "plain")
    ours, theirs = (RunFolder(Path(run)).checkpoint() for run in ("run", "plain"))
    assert far(ours.weights | ours.shared, theirs.weights | theirs.shared) < 1e-6
    assert ours.pooled["bound"].equal(theirs.pooled["bound"])
    (line,), (other,) = metrics("run"), metrics("plain")
    assert line["loss"] == pytest.approx(other["loss"], abs=1e-6)
    assert summary["privacy"]["secure_aggregation"]


def test_by_default_only_sums_leave_and_they_give_the_pooled_figures(four, capsys):
    summary = four.serve(FATCC | SCORED)
    said = capsys.readouterr().err
    assert said.index("coordinator reads only their sums") < said.index("is online")
    replied = [reply for reply in four.replied if reply]
    assert all(looks_like_noise(reply) for reply in replied if len(reply.tensors) > 4000)
    headers = [json.loads(reply.header) for reply in replied]
    assert not any(each.get(key) for each in headers for key in ("classes", "point", "score"))
    assert not any(row.get("loss") for line in metrics("run") for row in line["clients"])
    assert [(row["clean"], row["is_private"]) for row in summary["by_site"]] == [(None, True)] * 4

    pooled, own = summary["evaluation"], [RunFolder(Path(f"at-{s}")).summary() for s in FOUR]
    for figure, count in (("clean", "images"), ("robust", "samples")):
        sizes = [getattr(each.evaluation, count) for each in own]
        expected = np.average([getattr(each, figure) for each in own], weights=sizes)
        assert (pooled[figure], pooled[count]) == (pytest.approx(expected), sum(sizes))
    cells = [cell for each in own for cell in each.evaluation.clean_figures.confusion]
    for cell in pooled["clean_figures"]["confusion"]:
        key = cell["true"], cell["given"]
        assert cell["images"] == sum(c.images for c in cells if (c.true, c.given) == key)
    records = [RunFolder(Path(f"at-{site}")).record().data for site in FOUR]
    points = [metrics(f"at-{site}")[-1]["clean"] for site in FOUR]
    expected = np.average(points, weights=[each.validation for each in records])
    assert metrics("run")[-1]["clean"] == pytest.approx(expected, abs=1e-5)
    counts = np.sum([each.class_counts[0] for each in records], 0)
    population = RunFolder(Path("run")).model()[1].population
    assert population.prevalence == pytest.approx((counts + 0.5) / (counts + 0.5).sum())
    assert population.temperature != 1


def test_words_without_their_masks_are_not_noise(four, monkeypatch):
    monkeypatch.setattr(primitives, "apply_masks", lambda words, masks: None)
    four.serve(DEFAULT | {"rounds": 1})
    sent = [reply for reply in four.replied if reply and b'"examples"' in reply.header]
    assert [*map(looks_like_noise, sent)] == [False] * 4


def test_a_site_that_shares_its_figures_gives_away_no_other_sites(network):
    network.join("east", own={"report.counts": True})
    network.join("west")
    with pytest.warns(MuskoxWarning, match="no sum of the sites' scores"):
        summary = network.serve(DEFAULT | MASKED | {"rounds": 1})
    assert summary["clean"] == summary["by_site"][0]["clean"] == muskox.open_run("at-east").clean
    assert summary["by_site"][1]["clean"] is None


def test_the_others_are_summed_beside_a_site_that_withholds_its_scores(four):
    four.join("east", policy=Policy(scores=False))
    summary = four.serve(DEFAULT | SCORED | {"rounds": 1})
    assert summary["evaluation"]["sites"] == 3
    assert metrics("run")[0]["clean"] is not None


@pytest.mark.parametrize(
    ("sites", "changes", "cause"),
    [
        (CLASSES, {"server.aggregator": "krum"}, "krum needs each site's own update"),
        (CLASSES, {"schedule.sampled": 2}, "schedule.sampled is 2, and a masked sum needs 3"),
        (CLASSES, {"privacy.secure_aggregation": False}, "secure_aggregation is off"),
        (["east"], {}, "one site has no other"),
    ],
)
def test_what_cannot_be_masked_says_so_and_needs_each_owners_word(
    network, capsys, sites, changes, cause
):
    network.join(*sites, unmasked=False)
    with pytest.raises(MuskoxError, match=r"not masked.*--unmasked"):
        network.serve(DEFAULT | changes)
    assert cause in capsys.readouterr().err
    assert not any(network.replied)
    if changes.keys() - {"privacy.secure_aggregation"}:
        with pytest.raises(MuskoxError, match=cause):
            network.serve(DEFAULT | changes | {"privacy.secure_aggregation": True})


def test_a_class_at_one_site_keeps_its_name_and_its_prototype_there(network):
    write_folder("sites/east", ["Jane Doe"], seed=5)
    network.join(*CLASSES, unmasked=False)
    classes = network.serve(FATCC | {"rounds": 1})["classes"]
    assert [name for name in classes if not messages.is_code(name)] == ["ant", "bee", "dog"]
    sent = [*snapshot("run").values(), *(each.header for each in network.sent)]
    assert not any(b"Jane" in each or b'"cat"' in each for each in sent)
    at_east = muskox.open_run("at-east").summary["classes"]
    assert [
        messages.is_code(theirs)
        for theirs, n in zip(classes, at_east, strict=True)
        if n == "Jane Doe"
    ] == [True]
    known = RunFolder(Path("run")).checkpoint().shared["known"]
    assert known.tolist() == [not messages.is_code(name) for name in classes]


@pytest.mark.parametrize(
    ("slip", "message"),
    [("beetles", "Each pair is one"), ("beetel", "Rename it"), ("scarab", "Rename it")],
)
def test_names_that_look_alike_stop_a_masked_run(network, slip, message):
    write_sites("sites", {"a": ("ant", "beetle"), "b": ("ant", "beetle"), "c": ("ant", slip)})
    network.join("a", "b", "c")
    with pytest.raises(MuskoxError, match=f"(?s)look alike.*{message}"):
        network.serve(DEFAULT)


def test_a_site_may_join_late(network, updates):
    def meddle(site, request, reply):
        if (site, *stage_of(request.header)) == ("east", "unmask", 1):
            network.join("north")
        return reply

    network.join("east", "west")
    network.meddle = meddle
    summary = network.serve(
        DEFAULT | SCORED | {"rounds": 3, "evaluation.last": 3, "data.classes": "ant,bee,cat,dog"}
    )
    assert_each_round_is_the_mean_of_its_sites(updates, 3)
    assert [len(line["clients"]) for line in metrics("run")] == [2, 3, 3]
    assert all("clean" in line for line in metrics("run"))
    assert summary["evaluation"]["sites"] == 3


@pytest.mark.parametrize("stage", STAGES)
def test_a_site_may_drop_out_after_any_stage(four, updates, stage):
    lose_north(four, stage)
    four.serve(DEFAULT | {"evaluation.last": 2})
    assert_each_round_is_the_mean_of_its_sites(updates, 2)
    has_sent = STAGES.index(stage) >= 2
    assert [len(line["clients"]) for line in metrics("run")] == [3 + has_sent, 3]


def list_stages(network, round_):
    asked = [stage_of(request.header) for request in network.sent]
    return [*dict.fromkeys(stage for stage, of in asked if of == round_ and stage in STAGES)]


def test_a_round_takes_three_exchanges_unless_a_site_has_restarted(network, updates):
    def meddle(site, request, reply):
        if (site, *stage_of(request.header)) == ("west", "unmask", 2):
            network.join("west")
        return reply

    network.join("east", "west")
    network.meddle = meddle
    network.serve(DEFAULT | MASKED | {"rounds": 4, "evaluation.last": 4, "evaluation.every": 1})
    assert [len(list_stages(network, round_)) for round_ in range(1, 6)] == [5, 3, 5, 3, 0]
    assert_each_round_is_the_mean_of_its_sites(updates, 4)


@pytest.mark.parametrize("field", ["advert", "boxes"])
def test_bad_keys_for_the_next_round_cost_only_their_exchange(network, field):
    def meddle(site, request, reply):
        said = json.loads(reply.header)
        if site == "west" and said.get(field) and stage_of(request.header)[0] in STAGES[3:]:
            said[field] = said[field] | {"signature": "00"} if field == "advert" else {}
            return Packet(json.dumps(said).encode())
        return reply

    network.join("east", "west")
    network.meddle = meddle
    network.serve(DEFAULT | MASKED)
    assert list_stages(network, 2) == [*STAGES]
    assert [len(line["clients"]) for line in metrics("run")] == [2, 2]


def test_a_sum_is_unmasked_after_a_kill_though_the_sites_have_the_next_keys(network, updates):
    def meddle(site, request, reply):
        if (site, *stage_of(request.header)) == ("east", "unmask", 1):
            network.meddle = lambda site, request, reply: reply
            raise Killed
        return reply

    network.join("east", "west")
    network.meddle, asked = meddle, DEFAULT | MASKED | {"evaluation.last": 2}
    with pytest.raises(Killed):
        network.serve(asked)
    network.join("east", "west")
    network.serve(asked)
    assert_each_round_is_the_mean_of_its_sites(updates, 2)
    assert sum(stage_of(each.header) == ("train", 1) for each in network.sent) == 2


def test_a_round_that_is_asked_for_again_has_the_sites_own_prototypes(network):
    """Only north has cats, so that prototype never leaves it."""

    def meddle(site, request, reply):
        if (site, *stage_of(request.header)) == ("north", "train", 2):
            network.meddle = lambda site, request, reply: reply
            raise Killed
        return reply

    asked = DEFAULT | MASKED | {"objective.name": "fatcc"}
    for site in ("east", "north", "west"):
        network.join(site, out=f"calm-at-{site}")
    network.serve(asked, out="calm")
    network.join("east", "north", "west", new_run=True)
    network.meddle = meddle
    with pytest.raises(Killed):
        network.serve(asked)
    network.serve(asked)
    assert far(weights("run"), weights("calm")) == 0


def test_too_few_sites_make_it_wait_and_nothing_is_unmasked(four):
    four.leave_after("north", lambda request: stage_of(request.header)[0] == "distribute")
    with pytest.raises(StillWaitingError):
        four.serve(DEFAULT | MASKED | {"privacy.min_sites": 4}, deadline=0.1, patience=0.3)
    assert not {"confirm", "unmask"} & {stage_of(request.header)[0] for request in four.sent}


def test_two_of_three_go_on_where_each_owner_has_agreed_to_a_majority(network):
    asked = DEFAULT | MASKED | {"privacy.majority": True}
    network.join(*CLASSES, unmasked=False)
    with pytest.raises(MuskoxError, match=r"privacy\.majority=true"):
        network.serve(asked)
    network.join(*CLASSES, unmasked=False, own={"privacy.majority": True})
    lose_north(network, "unmask")
    network.serve(asked)
    assert [len(line["clients"]) for line in metrics("run")] == [3, 2]


def test_prototypes_follow_the_model_while_a_site_is_away(four, monkeypatch):
    used, train = [], SiteRun._train

    def training(site, request, state, model):
        used.extend([state.shared["prototypes"]] * (request.task.client == 0))
        return train(site, request, state, model)

    monkeypatch.setattr(SiteRun, "_train", training)
    lose_north(four, "unmask")
    with pytest.warns(MuskoxWarning, match="Round 2 has no sums by class"):
        four.serve(FATCC | MASKED | {"rounds": 3})
    assert RunFolder(Path("run")).checkpoint().shared["prototypes"].equal(used[1])
    assert (used[2] != used[1]).any(1).tolist() == [True, True, False, False]  # east's classes


def test_a_site_checks_its_own_update(four):
    """It does not say so, since a model can be made to overflow on one class alone."""
    replies = []
    four.meddle = lambda site, request, reply: replies.append(reply.header) or reply
    with (
        pytest.warns(MuskoxWarning, match="update is absurdly large"),
        pytest.raises(MuskoxError, match=r"rounds are void.*training\.lr is too large"),
    ):
        four.serve(DEFAULT | {"training.lr": 1e9, "training.clip": 0})
    assert not any(b"failed" in header for header in replies)


@pytest.mark.parametrize("part", ["narrow", "wide"])
def test_a_hostile_sites_rounds_are_void_and_the_run_goes_on_without_it(network, part):
    def meddle(site, request, reply):
        stage, round_ = stage_of(request.header)
        if site == "west" and stage == "train" and round_ > 1:
            words = messages.unpack(reply.tensors)["words"]
            return Packet(reply.header, messages.pack(words=words | {part: words[part] + 2**22}))
        return reply

    network.join(*CLASSES)
    network.meddle, asked = meddle, DEFAULT | {"rounds": 5, "data.classes": "ant,bee,cat,dog"}
    with (
        pytest.warns(MuskoxWarning, match="is void"),
        pytest.raises(MuskoxError, match=r"3 of 4 rounds are void.*(far longer|absurd)"),
    ):
        network.serve(asked)
    after_one = next(o for o in network.sent if stage_of(o.header) == ("train", 2))
    assert far(messages.unpack(after_one.tensors)["weights"], weights("run")) == 0

    network.leave("west")
    network.invited.remove("west")
    with pytest.raises(MuskoxError, match=r"changed the founding sites.*--new-run"):
        network.serve(asked)
    network.join("east", "north", new_run=True)
    assert network.serve(asked)["evaluation"]["sites"] == 2
    assert [len(line["clients"]) for line in metrics("run")] == [3, 3, 3, 3, 2]


def test_a_sum_whose_sites_are_gone_is_void_and_the_others_go_on(four):
    def meddle(site, request, reply):
        if stage_of(request.header) == ("train", 2) and site == "west":
            return Packet(b"{}")
        if stage_of(request.header) == ("confirm", 2) and site == "east":
            four.invited.remove(site)
            four.leave(site)
        return reply

    four.meddle = meddle
    with pytest.warns(UserWarning, match="Round 2 is void.*too few"):
        four.serve(DEFAULT | {"rounds": 3})
    assert len(metrics("run")[2]["clients"]) == 3


def test_twenty_sites_outlive_kills_at_every_stage(network, updates, monkeypatch):
    """In round 2 sites die at each stage and come back. In round 3 the coordinator does."""
    monkeypatch.setattr(site_pool, "GRACE_SECONDS", 0)
    names = [f"site{number:02}" for number in range(20)]
    for number, name in enumerate(names):
        write_folder(f"sites/{name}", ("ant", "bee"), seed=number)
    network.join(*names, unmasked=False)
    site_kills = {(names[n], stage, 2) for n, stage in enumerate(STAGES * 2)}
    own_kills = {(stage, 3) for stage in (*STAGES, "add point", "finish", "unmask score")}

    def meddle(site, request, reply):
        if (kill := (site, *stage_of(request.header))) == (names[-1], "unmask", 1):
            network.join(site, unmasked=False)  # so that round 2 makes its keys anew
        if kill in site_kills:
            site_kills.remove(kill)
            network.join(site, unmasked=False)
            return Lost() if site < names[5] else reply  # half die before their reply has left
        if kill[1:] in own_kills and site == names[10]:
            own_kills.remove(kill[1:])
            raise Killed
        return reply

    network.meddle, summary = meddle, None
    asked = DEFAULT | {
        "rounds": 3,
        "evaluation.last": 3,
        "evaluation.every": 3,
        "training.steps": 1,
    }
    while not summary:
        with suppress(Killed):
            summary = network.serve(asked)
    assert (site_kills, own_kills) == (set(), set())
    assert_each_round_is_the_mean_of_its_sites(updates, 3)
    assert [len(line["clients"]) for line in metrics("run")] == [20, 19, 20]
    assert summary["evaluation"]["sites"] == 20
    assert all(far(weights(f"at-{name}"), weights("run")) == 0 for name in names)


def test_the_shares_of_256_sites_give_the_secret_only_from_the_threshold():
    needed = rules.threshold(PrivacySettings(), 256)
    polynomial = [primitives.new_secret() for _ in range(needed)]
    shares = {n: primitives.share(polynomial, n) for n in range(257 - needed, 257)}
    assert (needed, primitives.combine(shares)) == (171, polynomial[0])
    shares.popitem()
    assert primitives.combine(shares) != polynomial[0]


@given(
    st.lists(st.lists(st.integers(-9, 9), min_size=4, max_size=4), min_size=3, max_size=5),
    st.integers(2, 3),
)
def test_a_row_opens_only_if_enough_sites_add_to_it(table, needed):
    rows, key = torch.tensor(table)[:, :, None].repeat(1, 1, 3), bytes(32)
    sent = [{ROWS: each.clone()} for each in rows]
    for number, words in enumerate(sent, 1):
        quorum.lock_rows(words, quorum.Seat(key, number), len(sent), needed)
    total, holders = {k: sum(each[k] for each in sent) for k in sent[0]}, (rows != 0).sum(0)
    assert (total[ROWS] != rows.sum(0))[holders > 0].all()
    quorum.unlock_rows(total, needed)
    assert total[ROWS].equal(rows.sum(0) * (holders >= needed))


@given(st.lists(st.floats(-1e15, 1e15), min_size=1, max_size=256))
def test_large_counts_add_up_in_words(values):
    total = sum(to_words({"a": torch.tensor([each], dtype=torch.float64)}) for each in values)
    found = from_words(total, {"a": torch.zeros(1)})["a"].item()
    assert found == pytest.approx(sum(values), abs=1e-4 + 1e-13 * max(map(abs, values)))


def test_a_site_of_371000_images_with_batchnorm_can_be_encoded():
    job, state = make_job({"model.head": "cosine", "server.aggregator": "fednova"})
    (counter,) = (name for name in state.weights if name.endswith("num_batches_tracked"))
    trained = state.weights | {counter: torch.tensor(11_594)}
    update = Update(client=0, examples=371_000, steps=11_594, weights=trained, stats={})
    like = Chain(job, state, scales := Scales(most_examples=371_000)).encode(update)
    chain = Chain(job, state, scales.changed(shares=like.share), is_masked=True)
    found = chain.decode(chain.encode(update))
    assert found.end[counter] == 11_594
    assert found.sums["rule/counts"].allclose(like.sums["rule/counts"])


@pytest.mark.parametrize("is_masked", [False, True])
def test_two_sites_with_a_class_each_are_asked_whether_those_are_one(network, is_masked):
    write_sites("sites", {"a": ("normal", "tumour"), "b": ("healthy", "tumour")})
    network.join("a", "b")
    with pytest.raises(MuskoxError, match=r"(?s)one class.*data\.classes"):
        network.serve(DEFAULT | {"privacy.secure_aggregation": is_masked})
