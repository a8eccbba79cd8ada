"""Secure aggregation: what the coordinator gets, and what it cannot get by lying or by retrying."""

import json
import threading
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from muskox import MuskoxError, machine
from muskox.config import recipes
from muskox.config.recipes import Recipe
from muskox.federation.coordinator import serve, site_pool
from muskox.federation.coordinator.audited_link import AuditedLink
from muskox.federation.enrolment import invitation
from muskox.federation.enrolment.coordinator_folder import CoordinatorFolder
from muskox.federation.protocol import messages
from muskox.federation.site.join import Site, SiteOptions
from muskox.federation.site.site_folder import SiteFolder
from muskox.federation.transport.https.node import Node
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation import primitives
from muskox.privacy.secure_aggregation.masker import (
    BrokenProtocolError,
    Masker,
    StaleError,
)
from muskox.store.run_folder import RunFolder
from muskox.training.codecs.fixed_point import FixedPoint
from tests.support.common import metrics, weights, write_folder
from tests.support.federation_processes import loopback_address
from tests.support.federation_sites import FATCC, SETTINGS, simulated, write_sites
from tests.support.memory_transport import StillWaitingError

MASKED = {"privacy.secure_aggregation": True}
STAGES = ("advertise", "distribute", "train-masked", "confirm", "unmask")
FOUR = ("east", "north", "south", "west")


class Killed(BaseException):
    pass


def stage_of(header):
    request = json.loads(header)
    return request["do"], request.get("task", request).get("round")


def far(first, second):
    return max((first[name].double() - second[name]).abs().max() for name in first)


def without_the_absent(network):
    """Or the coordinator would wait to give them the final model."""

    def meddle(site, request, reply):
        if stage_of(request.header)[0] == "finish" and "north" not in network.online:
            network.invited = [each for each in network.invited if each != "north"]
        return reply

    return meddle


@pytest.fixture
def four(network):
    write_folder("sites/south", ("ant", "cat"), seed=9)
    network.join(*FOUR)
    return network


@pytest.fixture
def updates(monkeypatch):
    """Each site's last change in each round, before it was masked."""
    found, encode, mask = {}, FixedPoint.encode, Masker.take_masks
    local = threading.local()

    def encoding(codec, change):
        local.change = change
        return encode(codec, change)

    def masking(masker, round_, *rest):
        masks = mask(masker, round_, *rest)
        found[round_, masker._path.parent.name] = local.change
        return masks

    monkeypatch.setattr(FixedPoint, "encode", encoding)
    monkeypatch.setattr(Masker, "take_masks", masking)
    return found


def assert_each_round_is_the_mean_of_its_sites(updates, rounds):
    folder = RunFolder(Path("run"))
    members, lines = folder.record().data.sites, metrics("run")
    assert [line["round"] for line in lines] == [*range(1, rounds + 1)]
    for line in lines:
        changes = [updates[line["round"], members[row["client"]]] for row in line["clients"]]
        total = sum(change.share for change in changes)
        mean = {k: sum(t.share * t.end[k] for t in changes) / total for k in changes[0].end}
        assert far(folder.kept_round(line["round"]) or weights("run"), mean) < 1e-6


@pytest.mark.parametrize(
    "plain",
    [
        FATCC,
        SETTINGS | {"server.aggregator": "fednova"},
        SETTINGS | {"model.name": "resnet9", "model.freeze": "0"},
    ],
    ids=["prototypes", "a rule's own sums", "BatchNorm"],
)
def test_a_masked_round_gives_the_plain_ones_result(four, plain):
    summary = four.serve(plain | MASKED | {"rounds": 1})
    simulated("sites", plain | {"rounds": 1}, "plain")
    ours, theirs = (RunFolder(Path(run)).checkpoint() for run in ("run", "plain"))
    assert far(ours.weights | ours.shared, theirs.weights | theirs.shared) < 1e-6
    (line,), (other,) = metrics("run"), metrics("plain")
    assert line["loss"] == pytest.approx(other["loss"], abs=1e-6)
    assert not any("loss" in row for row in line["clients"])
    assert line["bytes_up"] < 1.15 * other["bytes_up"]
    assert summary["privacy"]["secure_aggregation"]
    assert summary["evaluation"]["clean_figures"] is None  # counts by class stay at the sites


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


@pytest.mark.parametrize("how", ["masked", "plain", "without the masks"])
def test_a_sites_message_is_uniform_noise_and_is_not_without_masking(four, how, monkeypatch):
    if how == "without the masks":
        monkeypatch.setattr(primitives, "apply_masks", lambda words, masks: None)
    four.serve(FATCC | {"rounds": 1} | ({} if how == "plain" else MASKED))
    sent = [reply for reply in four.replied if reply and b'"examples"' in reply.header]
    assert [looks_like_noise(reply) for reply in sent] == [how == "masked"] * 4


@pytest.mark.parametrize("rule", ["trimmed-mean", "sfat"])
def test_a_rule_that_needs_single_updates_is_refused_by_name(four, rule):
    with pytest.raises(MuskoxError, match=f"{rule} needs each site's own update"):
        four.serve(SETTINGS | MASKED | {"server.aggregator": rule})


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_a_site_may_drop_out_or_restart_after_any_stage(four, updates, stage, restarts):
    def meddle(site, request, reply):
        if (site, *stage_of(request.header)) == ("north", stage, 1):
            four.meddle = without_the_absent(four)
            four.join("north") if restarts else four.leave("north")
        return reply

    four.meddle = meddle
    four.serve(SETTINGS | MASKED | {"evaluation.last": 2})
    assert_each_round_is_the_mean_of_its_sites(updates, 2)
    has_sent = restarts or STAGES.index(stage) >= 2
    assert [len(line["clients"]) for line in metrics("run")] == [3 + has_sent, 3 + restarts]


@pytest.mark.parametrize("stage", STAGES)
def test_a_killed_coordinator_never_unmasks_two_sums_of_a_round(four, updates, stage):
    """A site goes with it, so a new attempt would have other sites than the first."""

    def meddle(site, request, reply):
        if (site, *stage_of(request.header)) == ("east", stage, 1):
            raise Killed
        return reply

    four.meddle, asked = meddle, SETTINGS | MASKED | {"evaluation.last": 2}
    with pytest.raises(Killed):
        four.serve(asked)
    four.meddle = without_the_absent(four)
    four.leave("north")
    four.serve(asked)
    assert_each_round_is_the_mean_of_its_sites(updates, 2)
    requests = [json.loads(request.header) for request in four.sent]
    assert (
        len({str(o["survivors"]) for o in requests if (o["do"], o.get("round")) == ("confirm", 1)})
        == 1
    )


def test_too_few_sites_make_it_wait_and_nothing_is_unmasked(four):
    four.leave_after("north", lambda request: stage_of(request.header)[0] == "distribute")
    with pytest.raises(StillWaitingError):
        four.serve(SETTINGS | MASKED | {"privacy.min_sites": 4}, deadline=0.1, patience=1)
    assert not {"confirm", "unmask"} & {stage_of(request.header)[0] for request in four.sent}


def test_a_site_checks_its_own_update_and_the_coordinator_the_sum(four):
    with pytest.raises(MuskoxError, match="diverged in round 1, at every site"):
        four.serve(SETTINGS | MASKED | {"training.lr": 1e9, "training.clip": 0}, out="wild")

    def meddle(site, request, reply):
        stage, round_ = stage_of(request.header)
        if site == "west" and stage == "train-masked" and round_ > 1:
            words = messages.unpack(reply.tensors)["sums"]
            return Packet(reply.header, messages.pack(sums={k: v * 3 for k, v in words.items()}))
        return reply

    for site in FOUR:
        four.join(site, out=f"again-{site}")
    four.meddle = meddle
    with pytest.warns(UserWarning, match="Round 2 is void.*absurd"):
        four.serve(SETTINGS | MASKED | {"rounds": 2})
    after_one = next(o for o in four.sent[::-1] if stage_of(o.header) == ("train-masked", 2))
    assert far(messages.unpack(after_one.tensors)["weights"], weights("run")) == 0
    assert metrics("run")[1]["left_out"] == dict.fromkeys(FOUR, "the round is void")

    for site in FOUR:
        four.join(site, out=f"last-{site}")
    with (
        pytest.warns(UserWarning, match="is void"),
        pytest.raises(MuskoxError, match="3 rounds in a row are void"),
    ):
        four.serve(SETTINGS | MASKED | {"rounds": 9}, out="last")


def test_a_sum_whose_sites_are_gone_is_void_and_the_others_go_on(four):
    def meddle(site, request, reply):
        if stage_of(request.header) == ("train-masked", 1) and site == "west":
            return Packet(b"{}")
        if stage_of(request.header) == ("confirm", 1) and site == "east":
            four.invited.remove(site)
            four.leave(site)
        return reply

    four.meddle = meddle
    with pytest.warns(UserWarning, match="Round 1 is void.*too few"):
        four.serve(SETTINGS | MASKED | {"rounds": 2})
    assert len(metrics("run")[1]["clients"]) == 3


def test_a_run_with_too_few_sites_still_invited_says_so(four):
    def meddle(site, request, reply):
        if stage_of(request.header) == ("advertise", 2):
            four.invited = ["east", "north"]
        return reply

    four.meddle = meddle
    with pytest.raises(MuskoxError, match="needs 3 sites, and only 2"):
        four.serve(SETTINGS | MASKED)


@pytest.mark.parametrize("stage", ["prepare", "train-masked"])
def test_sites_that_were_told_other_scales_or_settings_unmask_nothing(four, monkeypatch, stage):
    def send(headers, *others):
        for site in headers.keys() & {"east", "north"}:
            if (request := json.loads(headers[site]))["do"] == stage == "prepare":
                request["config"]["settings"]["training.lr"] /= 1 + 1e-12
            elif request["do"] == stage:
                request["planned_shares"] *= 1000
            headers[site] = (
                json.dumps(request).encode() if request["do"] == stage else headers[site]
            )
        honest(headers, *others)

    honest = four.send
    monkeypatch.setattr(four, "send", send)
    with pytest.raises(BrokenProtocolError, match="same list and model"):
        four.serve(SETTINGS | MASKED)


class Bench:
    """Five sites' maskers, under a coordinator that the test plays."""

    def __init__(self, folder):
        self._folder, self._secrets = (
            folder,
            sorted((primitives.new_secret() for _ in range(5)), key=primitives.public_identity),
        )
        self.peers = [*map(primitives.public_identity, self._secrets)]

    def site(self, number):
        """As after a restart."""
        return Masker(
            self._folder / f"{self.peers[number]}.json", self._secrets[number], "run", self.peers, 3
        )

    def adverts(self):
        return [self.site(n).advertise(1) for n in range(5)]

    def masked(self, models="mmmmm"):
        adverts = self.adverts()
        boxes = [self.site(n).distribute(1, adverts) for n in range(5)]
        for n, own in enumerate(self.peers):
            theirs = {
                peer: each[own] for peer, each in zip(self.peers, boxes, strict=True) if peer != own
            }
            self.site(n).take_masks(1, theirs, models[n])

    def confirmed(self, numbers, by=None):
        listed = [self.peers[n] for n in numbers]
        return {self.peers[n]: self.site(n).confirm(1, listed) for n in by or numbers}


def test_swapped_keys_and_made_up_sites_are_refused(tmp_path):
    bench, secret = Bench(tmp_path), primitives.new_secret()
    adverts, public = bench.adverts(), primitives.public_key(secret)
    signature = primitives.sign(
        secret, primitives.statement("keys", "run", 1, adverts[1].channel, public)
    )
    swapped = adverts[1].model_copy(update={"mask": public, "signature": signature})
    made_up = swapped.model_copy(update={"identity": primitives.public_identity(secret)})
    for shown, message in [
        ([adverts[0], swapped, *adverts[2:]], "keys were swapped"),
        ([adverts[0], made_up, *adverts[2:]], "has no part in this"),
        (adverts[:2], "fewer than 3"),
        ([*adverts, adverts[1]], "comes twice"),
    ]:
        with pytest.raises(BrokenProtocolError, match=message):
            bench.site(0).distribute(1, shown)


def test_a_site_masks_once_and_sites_that_trained_other_models_unmask_nothing(tmp_path):
    (bench := Bench(tmp_path)).masked("mmxyz")
    with pytest.raises(StaleError):
        bench.site(0).check_ready(1)
    signatures = bench.confirmed(range(5))
    for number in range(5):
        with pytest.raises(BrokenProtocolError, match="same list and model"):
            bench.site(number).unmask(1, signatures)


@settings(max_examples=12)
@given(
    st.lists(
        st.lists(st.sets(st.integers(0, 4), min_size=2), min_size=1, max_size=2),
        min_size=1,
        max_size=3,
    )
)
def test_whatever_lists_it_shows_in_whatever_attempts_one_sum_of_three_or_more_opens(
    tmp_path, attempts
):
    bench, opened = Bench(tmp_path), set()
    for lists in attempts:
        bench.masked()
        for listed in lists:
            signatures = {}
            for number in listed:
                with suppress(BrokenProtocolError, StaleError):
                    signatures |= bench.confirmed(listed, by=[number])
            for number in range(5):
                with suppress(BrokenProtocolError, StaleError):
                    bench.site(number).unmask(1, signatures)
                    opened.add(frozenset(listed))
    first = next((each for lists in attempts for each in lists if len(each) >= 3), None)
    assert opened == ({frozenset(first)} if first else set())


def test_twenty_sites_on_loopback_outlive_kills_at_every_stage(updates, monkeypatch):
    """In round 1 sites die at each stage and come back. In round 2 the coordinator does."""
    monkeypatch.setattr("muskox.report.writer.write_report", lambda *_, **__: None)
    monkeypatch.setattr(site_pool, "GRACE_SECONDS", 0)
    names = [f"site{number:02}" for number in range(20)]
    write_sites("sites", dict.fromkeys(names, ("ant", "bee")))
    home = CoordinatorFolder.create(Path("federation"), loopback_address())
    site_kills = {(names[n], stage, 1) for n, stage in enumerate(STAGES * 2)}
    own_kills, received, errors = {(stage, 2) for stage in STAGES}, [], []
    receive = AuditedLink.receive

    def run_site(name, path):
        while True:
            site = Site(
                name,
                str(Path("sites", name).resolve()),
                Path(f"at-{name}"),
                SiteFolder.named(name),
                SiteOptions(),
            )
            with (
                closing(site),
                closing(Node(invitation.read(path), site.state.path)) as node,
                suppress(Killed),
            ):
                while not site.finished:
                    request = node.receive()
                    is_due = (kill := (name, *stage_of(request.header))) in site_kills
                    # Half of them die before their work, and half between that and their reply.
                    reply = None if is_due and name < names[5] else site.answer(request)
                    if is_due:
                        site_kills.remove(kill)
                        node._is_connected = False  # so that it says no goodbye
                        raise Killed
                    if reply:
                        node.reply(reply)
                return

    def guarded(*arguments):
        try:
            run_site(*arguments)
        except Exception as error:
            errors.append(error)

    def receiving(link, timeout):
        assert not errors
        outcomes = receive(link, timeout)
        received.extend(
            each for each in outcomes.values() if b'"examples"' in getattr(each, "header", b"")
        )
        for site in outcomes:
            if (kill := (link._asked[site]["what"], link._asked[site].get("round"))) in own_kills:
                own_kills.remove(kill)
                raise Killed
        return outcomes

    monkeypatch.setattr(AuditedLink, "receive", receiving)
    threads = [
        threading.Thread(target=guarded, args=(n, home.invite(n, None)), daemon=True) for n in names
    ]
    given_ = recipes.load(None, SETTINGS | MASKED | {"evaluation.last": 2, "training.steps": 1})
    with machine.threads(1):
        for thread in threads:
            thread.start()
        for _ in range(len(STAGES) + 1):
            with suppress(Killed):
                serve.serve(
                    home,
                    Recipe.from_settings(given_),
                    Path("run"),
                    serve.ServeOptions(quorum=None, deadline=120),
                )
        for thread in threads:
            thread.join(60)
    assert (site_kills, own_kills, errors) == (set(), set(), [])
    assert_each_round_is_the_mean_of_its_sites(updates, 2)
    assert min(len(line["clients"]) for line in metrics("run")) >= 11
    assert all(map(looks_like_noise, received))
    assert all(far(weights(f"at-{name}"), weights("run")) == 0 for name in names)
