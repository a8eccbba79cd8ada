"""A coordinator that the tests play, which lies to the product's own sites in this process."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from muskox import MuskoxError, rng
from muskox.config.settings import PrivacySettings
from muskox.federation.protocol import messages
from muskox.federation.site.policy import Policy
from muskox.federation.site.site_folder import SiteFolder
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation import ROWS, primitives, quorum
from muskox.privacy.secure_aggregation.masker import BrokenProtocolError, Masker
from muskox.privacy.secure_aggregation.memory import SignedError, StaleError
from muskox.privacy.secure_aggregation.rules import Advert, Cohort, Founders, Label
from tests.support.common import metrics
from tests.support.federation_sites import DEFAULT, FOUR, MASKED, Killed, stage_of

ROUND = Label(step="train", round=1)
SEED = rng.derive(0, "client", 2, 9)
REFUSALS = (BrokenProtocolError, SignedError, StaleError)


class Bench:
    """Founders 0 to 4, and sites that the coordinator made up. Site n adds 10**n."""

    def __init__(self, folder, made_up=0):
        self._folder, self.secrets = folder, [primitives.new_secret() for _ in range(5 + made_up)]
        self.keys = [*map(primitives.public_identity, self.secrets)]
        self.founders = Founders("run", self.keys[:5], PrivacySettings())

    def site(self, n):
        """As after a restart."""
        return Masker(self._folder / f"{self.keys[n]}.json", self.secrets[n], self.founders)

    def collect(self, sites, label=ROUND, panel=(), terms=lambda n: "model", name=""):
        self.label = label
        self.adverts = {n: self.site(n).advertise(label, abstains=False) for n in sites}
        boxes = {n: self.site(n).distribute(label, [*self.adverts.values()]) for n in sites}
        self.words = {n: {name: torch.tensor([[10**n]])} for n in sites}
        for n in sites:
            own = {self.keys[m]: b[self.keys[n]] for m, b in boxes.items() if self.keys[n] in b}
            cohort = Cohort(sites=self._list(sites), panel=self._list(panel), boxes=own)
            self.site(n).mask(label, cohort, terms(n), self.words[n])

    def confirm(self, listed, by):
        return {self.keys[n]: self.site(n).confirm(self.label, self._list(listed)) for n in by}

    def open(self, listed, by, signatures=None):
        signatures = signatures or self.confirm(listed, by)
        replies = {self.keys[n]: self.site(n).unmask(self.label, signatures) for n in by}
        keys = {each.identity: each.mask for each in self.adverts.values()}
        shares, terms = {k: v[0] for k, v in replies.items()}, next(iter(replies.values()))[1]
        total = {"": sum(self.words[n][""] for n in listed)}
        masks = self.founders.recover_masks(keys, self._list(listed), shares, terms)
        primitives.apply_masks(total, masks)
        return total[""].item()

    def _list(self, sites):
        return [self.keys[n] for n in sites]


def test_a_sum_opens_with_a_founder_and_a_latecomer_dropped_out(tmp_path):
    (bench := Bench(tmp_path, made_up=2)).collect(range(7))
    assert bench.open([0, 1, 2, 3, 5], by=range(4)) == 101111


def test_a_round_opens_once(tmp_path):
    (bench := Bench(tmp_path)).collect(range(5))
    assert bench.open(range(5), by=range(4)) == 11111
    with pytest.raises(BrokenProtocolError, match="changed the list"):
        bench.confirm(range(4), by=[0])
    with pytest.raises(SignedError):
        bench.collect(range(5))
    with pytest.raises(StaleError):
        bench.site(4).check_ready(ROUND)


def test_a_later_rounds_keys_neither_end_a_round_nor_open_it_again(tmp_path):
    (bench := Bench(tmp_path)).collect(range(5))
    signatures = bench.confirm(range(5), by=range(5))
    for n in [*range(5)] * 2:
        bench.site(n).advertise(Label(step="train", round=2), abstains=False)
    assert bench.open(range(5), by=range(4), signatures=signatures) == 11111
    with pytest.raises(BrokenProtocolError, match="changed the list"):
        bench.confirm(range(4), by=[0])
    with pytest.raises(SignedError):
        bench.site(0).advertise(ROUND, abstains=False)


@settings(max_examples=10)
@given(
    st.lists(
        st.lists(st.sets(st.integers(0, 4), min_size=3), min_size=1, max_size=3),
        min_size=1,
        max_size=2,
    )
)
def test_with_a_site_that_signs_anything_one_sum_of_a_round_opens_at_most(tmp_path, attempts):
    """Site 4 forgets what it has signed. An attempt's first set is also its cohort."""
    bench, opened = Bench(tmp_path), set()
    for lists in attempts:
        (tmp_path / f"{bench.keys[4]}.json").unlink(missing_ok=True)
        with suppress(*REFUSALS):
            bench.collect(sorted(lists[0] | {4}))
            before = (path := tmp_path / f"{bench.keys[4]}.json").read_bytes()
            for listed in lists:
                signatures = {}
                path.write_bytes(before)
                for n in listed:
                    with suppress(*REFUSALS):
                        signatures |= bench.confirm(listed, by=[n])
                for n in range(4):
                    with suppress(*REFUSALS):
                        bench.site(n).unmask(ROUND, signatures)
                        opened.add(frozenset(listed))
    assert len(opened) <= 1
    assert all(len(each) >= 4 for each in opened)


def test_a_site_that_signs_two_lists_unmasks_no_second_sum(tmp_path):
    (bench := Bench(tmp_path)).collect(range(5))
    before = (path := tmp_path / f"{bench.keys[4]}.json").read_bytes()
    assert bench.open([0, 1, 2, 4], by=[0, 1, 2, 4]) == 10111
    path.write_bytes(before)
    signatures = bench.confirm([1, 2, 3, 4], by=[3, 4])
    with pytest.raises(BrokenProtocolError, match="too few sites confirm"):
        bench.site(3).unmask(ROUND, signatures)


def test_a_site_that_was_given_another_model_spoils_the_sum_though_it_never_signs(tmp_path):
    """The others could have been given a model whose gradient is zero."""
    (bench := Bench(tmp_path)).collect(range(5), terms=lambda n: "crafted" if n == 4 else "dead")
    assert abs(bench.open(range(5), by=range(4))) > 10**9


def test_made_up_sites_make_no_quorum_and_hold_no_share(tmp_path):
    bench = Bench(tmp_path, made_up=6)
    with pytest.raises(BrokenProtocolError, match="fewer than 4 of the sites that the run began"):
        bench.collect([0, *range(5, 11)])
    bench.collect(range(11))
    assert {*bench.site(0).distribute(ROUND, [*bench.adverts.values()])} == {*bench.keys[1:5]}
    with pytest.raises(BrokenProtocolError, match="fewer than 4"):
        bench.confirm([0, *range(5, 11)], by=[0])


def test_swapped_and_repeated_keys_are_refused(tmp_path):
    bench = Bench(tmp_path)
    adverts = [bench.site(n).advertise(ROUND, abstains=False) for n in range(5)]
    for shown, message in [
        (adverts[1].changed(mask=primitives.public_key(primitives.new_secret())), "swapped"),
        (adverts[1].changed(abstains=True), "swapped"),
        (adverts[2], "comes twice"),
    ]:
        with pytest.raises(BrokenProtocolError, match=message):
            bench.site(0).distribute(ROUND, [adverts[0], shown, *adverts[2:]])


@pytest.mark.parametrize("step", ["train", "point", "score"])
def test_counts_are_never_summed_again_without_a_site(tmp_path, step):
    first = Label(step="score", round=1) if step == "score" else ROUND
    (bench := Bench(tmp_path)).collect(range(5), first, range(5))
    bench.confirm(range(5), by=range(1, 5))
    later = Label(step=step, round=2)
    for panel, listed, refusal in [
        (range(4), range(5), SignedError),
        (range(5), range(4), BrokenProtocolError),
        (range(2), range(5), BrokenProtocolError),
    ]:
        bench.collect(range(5), later, panel)
        with pytest.raises(refusal):
            bench.confirm(listed, by=[1])
    bench.collect(range(5), later, range(5))
    assert bench.open(range(5), by=range(4)) == 11111


def test_a_made_up_founder_is_refused_by_a_site_that_pins_its_peers(four):
    pins = [primitives.fingerprint(SiteFolder.named(site).identity) for site in FOUR[1:3]]
    four.join("east", policy=Policy(peers=pins))
    with pytest.raises(MuskoxError, match="is not pinned"):
        four.serve(DEFAULT)


def test_a_founder_is_not_lost_from_the_list_unnoticed(tmp_path):
    own, *others = keys = sorted(Bench(tmp_path).keys)
    for founders in ([*keys[:3], keys[3] + keys[4]], [*keys, own]):
        with pytest.raises(ValueError, match="founders"):
            messages.Advertise(label=ROUND, founders=founders)
    policy = Policy(peers=[*map(primitives.fingerprint, others)])
    assert [len([*policy.objections_to_pins(each, own)]) for each in (keys, keys[:2])] == [0, 3]


def test_a_site_outside_the_panel_adds_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(primitives, "apply_masks", lambda words, masks: None)
    (bench := Bench(tmp_path)).collect(range(5), panel=range(4), name=ROWS)
    assert [each[ROWS].item() for each in bench.words.values()] == [1, 10, 100, 1000, 0]


def serve_until(network, stage, settings):
    def meddle(site, request, reply):
        if site == "east" and stage_of(request.header)[0] == stage:
            raise Killed
        return reply

    network.meddle = meddle
    with pytest.raises(Killed):
        network.serve(settings)
    network.meddle = lambda site, request, reply: reply
    return network.sent[-1]


@pytest.mark.filterwarnings("ignore:.*are left out")
def test_a_site_gives_one_number_of_images(network):
    network.join("east", "west")
    serve_until(network, "describe", DEFAULT | MASKED)
    network.join("east", "west")
    with pytest.raises(MuskoxError, match=r"how many images.*--new-run"):
        network.serve(DEFAULT | {"data.classes": "ant,cat"})
    lie(network, ("prepare", None), lambda _, request, __: request.update(classes=["ant", "cat"]))
    with pytest.raises(MuskoxError, match="how many images"):
        network.serve(DEFAULT | MASKED)


def test_a_site_neither_abstains_on_request_nor_takes_another_model_for_an_earlier_round(network):
    network.join("east", "west")
    serve_until(network, "unmask point", DEFAULT | MASKED | {"evaluation.every": 2})
    site, early = network.online["east"], messages.Advertise(label=Label(step="score", round=2))
    assert json.loads(site.answer(Packet(early.encode())).header) == {"failed": "stale"}
    first, second = (each for each in network.sent if b'"client":0' in each.header)
    with pytest.raises(MuskoxError, match="two models as that of round 0"):
        site.answer(Packet(first.header, second.tensors))


def test_sites_that_scored_under_other_settings_unmask_nothing(network):
    def change(site, request, groups):
        request["config"]["settings"]["evaluation.samples"] = 3 + (site == "east")

    network.join("east", "west")
    serve_until(network, "finish", asked := DEFAULT | MASKED | {"rounds": 1})
    lie(network, ("prepare", None), change)
    with pytest.raises(BrokenProtocolError, match="same list and model"):
        network.serve(asked)


def test_classes_are_compared_among_all_or_not_at_all(four):
    lie(four, ("add classes", 0), lambda _, request, __: request["cohort"].update(panel=[]))
    with pytest.raises(BrokenProtocolError, match="only some sites"):
        four.serve(DEFAULT)


def test_a_site_refuses_a_run_without_one_that_it_compared_classes_with(four):
    serve_until(four, "describe", DEFAULT)
    lie(four, ("prepare", None), lambda _, request, __: request["peers"].pop())
    with pytest.raises(MuskoxError, match="is no founder of the run"):
        four.serve(DEFAULT)


def lie(network, stage, change):
    """The coordinator is the product's own, but `change` edits each request of that stage."""
    send = network.send

    def lying(headers, tensors, limit):
        for site, header in headers.items():
            request, groups = json.loads(header), None
            if stage_of(header) == stage:
                change(site, request, groups := messages.unpack(tensors) if tensors else {})
            send(
                {site: json.dumps(request).encode() if groups is not None else header},
                messages.pack(**groups) if groups else tensors,
                limit,
            )

    network.send = lying


def make_constant(groups):
    for value in groups["weights"].values():
        value.zero_()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda request, _: request["task"].update(adversarial_ratio=0.0), "agreed schedule"),
        (lambda request, _: request["task"].update(lr=5.0), "agreed schedule"),
        (lambda request, _: request["task"].update(noise=0.0), "agreed schedule"),
        (lambda request, _: request["task"].update(client=9, seed=SEED), "another client"),
        (lambda request, _: request.update(cohort=None), "does not mask as agreed"),
        (lambda _, groups: groups["pooled"].update({"class-counts": torch.ones(9)}), "cannot give"),
        (lambda _, groups: groups["pooled"]["bound"].zero_(), "cannot give"),
        (lambda _, groups: groups["pooled"]["class-counts"].fill_(torch.nan), "cannot give"),
    ],
)
def test_a_changed_task_is_refused(network, change, message):
    network.join("east", "west")
    lie(network, ("train", 2), lambda site, *request: change(*request))
    with pytest.raises(MuskoxError, match=message):
        network.serve(DEFAULT | {"data.classes": "ant,bee,dog"})


def test_sites_that_were_told_other_scales_unmask_nothing(four):
    def change(site, request, groups):
        request["scales"]["shares"] *= 1 if site == "east" else 1000

    lie(four, ("train", 1), change)
    with pytest.raises(BrokenProtocolError, match="same list and model"):
        four.serve(DEFAULT)


def test_a_constant_model_in_a_scoring_order_gives_a_sum_alone_and_ends_the_run(four):
    lie(four, ("watch", 1), lambda site, request, groups: make_constant(groups))
    with pytest.raises(MuskoxError, match="two models as that of round 1"):
        four.serve(DEFAULT | {"evaluation.every": 1})
    assert not any(json.loads(reply.header).get("point") for reply in four.replied if reply)
    assert "by_site" not in metrics("run")[0]


def test_a_constant_model_for_one_site_gives_no_figure(four):
    lie(four, ("watch", 1), lambda site, _, groups: site == "east" and make_constant(groups))
    with pytest.raises(BrokenProtocolError, match="same list and model"):
        four.serve(DEFAULT | {"evaluation.every": 1})
    assert not metrics("run")


def test_a_round_is_void_if_the_coordinator_starts_it_again_after_the_sites_have_signed(four):
    def meddle(site, request, reply):
        if stage_of(request.header) == ("unmask", 1):
            four.meddle = lambda site, request, reply: reply
            raise Killed
        return reply

    four.meddle = meddle
    with pytest.raises(Killed):
        four.serve(DEFAULT)
    Path("run/masked-round.safetensors").unlink()
    with pytest.warns(UserWarning, match="Round 1 is void.*have signed"):
        four.serve(DEFAULT)
    assert sum(stage_of(each.header) == ("train", 1) for each in four.sent) == 4


def test_classes_are_not_compared_again_without_a_site(four):
    def meddle(site, request, reply):
        if stage_of(request.header)[0] == "describe":
            raise Killed
        return reply

    four.meddle = meddle
    with pytest.raises(Killed):
        four.serve(DEFAULT)
    four.invited.remove("north")
    with pytest.raises(MuskoxError, match="with one set of sites only"):
        four.serve(DEFAULT)


def test_a_site_answers_for_one_list_of_shared_names(four):
    request, site = json.loads(serve_until(four, "describe", DEFAULT).header), four.online["east"]
    site.answer(Packet(json.dumps(request).encode()))
    for guess in (["ant"], ["cat"]):  # it holds the first
        with pytest.raises(MuskoxError, match="classes that the sites share have changed"):
            site.answer(Packet(json.dumps(request | {"common": guess}).encode()))


@given(st.integers(2, 30), st.data())
def test_a_panel_keeps_two_honest_sites_whoever_abstains(founders, data):
    keys, size = [f"{n:064x}" for n in range(founders)], data.draw(st.integers(1, founders))
    blank = {"channel": "00", "mask": "00", "signature": "00", "abstains": True}
    adverts = [Advert(identity=key, **blank) for key in keys[size:]]
    rules = Founders("run", keys, PrivacySettings())
    colluders = min(2 * rules.needed - founders - 1, founders - 2)
    assert rules.is_panel(keys[:size], adverts) == (size - colluders >= 2)


def test_a_founder_cannot_tell_whose_names_are_whose():
    """All that it knows of another site's seat leaves that site's rows open."""
    seat, names = quorum.Seat(b"key", 1), {"ant": ("ant", "class-1")}
    tables = [quorum.lock_names(names, seat, 4, 16) for _ in range(4)]
    assert len({tuple(table[:, 0].tolist()) for table in tables}) > 1
    assert quorum.unlock_names(tables[0]) == [([], ["class-1"])]
    with pytest.raises(ValueError, match="collided"):
        quorum.unlock_names(2 * tables[1])
