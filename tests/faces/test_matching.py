from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from muskox import MuskoxError
from muskox.faces import embeddings
from muskox.faces.embeddings import unit
from muskox.faces.gallery.contents import Gallery
from muskox.faces.gallery.faces import NO_FACES, UNKNOWN, FaceTable
from muskox.faces.matching import doubts, threshold, visits
from muskox.faces.matching.matcher import MATCH_CONFIDENCE, Matcher
from muskox.serving.predictor import Predictor
from tests.support.faces_support import called, crowd, identify


def matcher(people, strangers=NO_FACES, rate=0.01):
    return Matcher(Gallery("", "", rate, people, strangers))


def let_in(door, faces):
    return np.mean([name != UNKNOWN for name, _ in identify(door, faces.vectors)])


@pytest.mark.parametrize(
    ("size", "rate"), [(1, 0.01), (4, 0.01), (40, 0.01), (4, 0.001), (4, 0.05)]
)
def test_new_strangers_get_in_at_the_stated_rate_whatever_the_gallerys_size(size, rate):
    newcomers = crowd(2000, 2, seed=0)
    doors = [matcher(crowd(size, 5, 100 + n), crowd(25, 40, 200 + n), rate) for n in range(20)]
    assert rate / 10 < np.mean([let_in(door, newcomers) for door in doors]) <= rate


def test_a_few_strangers_with_many_photos_are_not_taken_for_many_strangers():
    """Their plain quantile lets in several times the rate."""
    newcomers, ours, plain = crowd(2000, 1, seed=0, spread=0.2), [], []
    for n in range(60):
        centre, few = crowd(1, 1, 100 + n).vectors[0], crowd(10, 100, 200 + n, spread=0.2)
        known, new = 1 - few.vectors @ centre, 1 - newcomers.vectors @ centre
        ours.append(np.mean(new <= threshold.radius(few.names, known[:, None], 0.01)))
        plain.append(np.mean(new <= np.quantile(known, 0.01)))
    assert np.mean(ours) < 0.012
    assert np.mean(plain) > 0.04


def test_members_are_recognised_from_new_photos():
    everyone = crowd(4, 30, seed=1)
    enrolled = np.arange(120) % 30 < 10
    door = matcher(everyone[enrolled], crowd(20, 20, seed=2))
    names = [name for name, _ in identify(door, everyone.vectors[~enrolled])]
    assert np.mean(names == everyone.names[~enrolled]) > 0.95
    assert "1% false accepts, on 400 photos of 20 strangers" in door.calibration.explanation
    assert door.warnings() == []
    assert door.leave_one_out[1] == 40
    assert door.leave_one_out[0] >= 37


@given(share=st.floats(0.01, 1.9))
def test_the_threshold_is_at_a_confidence_of_six_tenths(share):
    person = crowd(1, 1, seed=1)
    door = matcher(person, crowd(20, 20, seed=2))
    centre, cosine = person.vectors[0], 1 - share * door.radius
    aside = unit(np.roll(centre, 1) - centre * (np.roll(centre, 1) @ centre))
    face = (cosine * centre + np.sqrt(1 - cosine**2) * aside).astype(np.float32)
    ((name, confidence),) = identify(door, face[None])
    if share < 0.999:
        assert name == "1-0"
        assert MATCH_CONFIDENCE <= confidence <= 1
        assert confidence == pytest.approx(3 / (3 + 2 * share), abs=1e-3)
    elif share > 1.001:
        assert (name, confidence) == (UNKNOWN, 0)


@pytest.mark.parametrize(
    "strangers",
    [NO_FACES, crowd(9, 50, seed=2), crowd(33, 3, seed=2)],
    ids=["none", "9", "99 photos"],
)
def test_with_too_few_strangers_only_near_certain_matches_pass(strangers):
    everyone = crowd(4, 20, seed=1)
    enrolled = everyone[::2]
    door = matcher(enrolled, strangers)
    assert not door.calibrated
    assert "too few people" in door.warnings()[0]
    assert [name for name, _ in identify(door, unit(enrolled.vectors + 0.01))] == [*enrolled.names]
    assert let_in(door, everyone[1::2]) == let_in(door, crowd(5000, 1, seed=3)) == 0


def test_a_large_gallery_sets_its_own_threshold_unless_the_model_trained_on_it():
    door = matcher(crowd(30, 5, seed=1))
    assert "150 photos of 30 enrolled people" in door.calibration.explanation
    assert 0 < let_in(door, crowd(5000, 1, seed=3)) < 0.02
    assert not matcher(crowd(30, 5, seed=1, trained=True)).calibrated


def test_an_enrolled_person_does_not_count_as_a_stranger():
    strangers = crowd(20, 20, seed=2)
    first = strangers[:5]
    by_name = replace(first, digests=first.digests + 1)
    by_photo = replace(first, names=np.full(5, "Ann", object))
    for person in (by_name, by_photo):
        door = matcher(person, strangers)
        assert "of 19 strangers" in door.calibration.explanation
        assert let_in(door, strangers[5:20]) > 0.9


def test_people_who_share_a_camera_tighten_a_threshold_from_elsewhere():
    def at_the_door(faces):
        return replace(faces, vectors=unit(faces.vectors + 0.3))

    people, visitors = at_the_door(crowd(4, 10, seed=1)), at_the_door(crowd(1000, 1, seed=3))
    strangers = crowd(20, 20, seed=2)
    alone, door = matcher(people[:10], strangers), matcher(people, strangers)
    assert let_in(alone, people[10:]) > 0.9
    assert ((door.confidences(people.vectors) >= MATCH_CONFIDENCE).sum(axis=1) <= 1).mean() > 0.75
    assert let_in(door, visitors) < let_in(alone, visitors)
    assert "same camera" in door.warnings()[0]


EVERYONE = crowd(3, 40, seed=1, spread=0.5)
ANN, BEN, GUS = (
    called(name, EVERYONE[40 * n :][:40]) for n, name in enumerate(["Ann", "Ben", "Gus"])
)
STRANGERS = crowd(30, 10, seed=2, spread=0.5)


def home(*more):
    return matcher(FaceTable.concatenate([ANN[:10], BEN[:10], *more]), STRANGERS)


@pytest.mark.parametrize(
    "mistake",
    [
        called("Ann", BEN[10:11]),
        called("Ann", BEN[:1]),
        called("Ann", GUS[:3]),
        called("Ana", ANN[:10]),
        called("Ana", ANN[10:11]),
    ],
    ids=["Ben as Ann", "the same photo", "a stranger as Ann", "two names", "two names, one photo"],
)
def test_a_mistake_in_a_stored_gallery_costs_nobody_their_recognition(mistake):
    door = home(mistake)
    assert let_in(door, ANN[20:]) >= 0.95
    assert [name for name, _ in identify(door, BEN.vectors[20:])] == ["Ben"] * 20


def test_stored_mistakes_are_pointed_out():
    assert (home().warnings(), doubts.list_doubts(home())) == ([], [])
    (doubt,) = doubts.list_doubts(home(wrong := called("Ann", BEN[10:11])))
    assert doubt == doubts.Doubt("Ann", wrong.ids[0], False, "Ben")
    (warning,) = home(called("A n", ANN[10:15])).warnings()
    assert warning.endswith("muskox faces merge 'A n' Ann")


def visit(door, frames, seen=None, start=0):
    seen = seen or visits.Visits()
    found = (seen.match(door, frame[None], start + n)[0] for n, frame in enumerate(frames))
    return [match.nearest or UNKNOWN for match in found]


def test_many_frames_give_a_stranger_no_more_tries():
    door = matcher(crowd(4, 10, seed=1), crowd(60, 10, seed=2), rate=0.05)
    stays = crowd(200, 30, seed=3).vectors.reshape(200, 30, -1)
    alone = np.array([[name != UNKNOWN for name, _ in identify(door, stay)] for stay in stays])
    together = [set(visit(door, stay)) != {UNKNOWN} for stay in stays[alone.any(axis=1)]]
    assert sum(together) / 200 <= 0.05 < alone.any(axis=1).mean() / 2


@given(seed=st.integers(0, 99))
def test_other_frames_never_let_in_a_face_that_alone_is_refused(seed):
    door, frames = home(), np.random.default_rng(seed).permutation(EVERYONE.vectors)[:25]
    frames = unit(frames + 0.8 * np.roll(frames, 1, axis=0))  # faces between two people's
    for pooled, (alone, _) in zip(visit(door, frames), identify(door, frames), strict=True):
        assert pooled == UNKNOWN or alone != UNKNOWN


def test_members_who_come_with_each_other_and_a_stranger_are_all_named():
    frames = np.stack([each.vectors[20:] for each in (GUS, ANN, BEN)], axis=1).reshape(60, -1)
    assert visit(home(), frames) == [UNKNOWN, "Ann", "Ben"] * 20


def test_a_look_alike_gains_nothing_by_following_a_member_until_their_visit_is_forgotten():
    door, seen, centre = matcher(ANN[:1], STRANGERS), visits.Visits(), ANN.vectors[0]
    aside = unit(GUS.vectors[0] - centre * (GUS.vectors[0] @ centre))
    cosines = 1 - door.radius * np.array([1.3, 0.95])
    far, near = (cosine * centre + np.sqrt(1 - cosine**2) * aside for cosine in cosines)
    assert visit(door, [centre] * 5 + [far, far, near], seen) == ["Ann"] * 5 + [UNKNOWN] * 3
    assert visit(door, [near, near], seen, start=visits.SECONDS + 8) == ["Ann"] * 2


def test_an_empty_gallery_knows_nobody():
    assert identify(matcher(NO_FACES, crowd(20, 20, seed=2)), crowd(1, 1, 1).vectors) == [
        (UNKNOWN, 0)
    ]


@pytest.mark.parametrize(("value", "message"), [(1, "same features"), (np.nan, "not finite")])
def test_a_broken_model_is_refused(value, message):
    model = Predictor([], (3, 8, 8), "", lambda x: (x, np.full((len(x), 4), value, np.float32)))
    with pytest.raises(MuskoxError, match=message):
        embeddings.check_not_collapsed(model)
