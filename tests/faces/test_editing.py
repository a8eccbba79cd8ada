"""Editing a gallery, and undoing that: in its folder, and through the API."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from muskox.faces.gallery import edits
from muskox.faces.gallery.contents import Gallery
from muskox.faces.gallery.faces import EditError, FaceTable
from muskox.faces.gallery.folder import GalleryFolder
from muskox.faces.matching import doubts
from muskox.faces.matching.matcher import Match, Matcher
from muskox.faces.web.kept_faces import KeptFace, KeptFaces
from tests.support.common import snapshot
from tests.support.faces_server import serving
from tests.support.faces_support import called, command, crowd, photo_of, tint_model

EVERYONE = crowd(3, 20, seed=1, spread=0.4)
ANN, BEN, GUS = (
    called(name, EVERYONE[20 * n :][:20]) for n, name in enumerate(["Ann", "Ben", "Gus"])
)
BLANK = Gallery("a" * 64, "", strangers=crowd(30, 10, seed=2, spread=0.4))
HOME = edits.add(BLANK, FaceTable.concatenate([ANN[:10], BEN[:10]]))


def list_questions(gallery):
    return [(d.name, d.looks_like) for d in doubts.list_doubts(Matcher(gallery)) if d.is_set_aside]


@pytest.mark.parametrize(
    ("faces", "questions"),
    [
        (FaceTable.concatenate([ANN[10:], BEN[10:], GUS]), []),
        (called("Ann", BEN[10:11]), [("Ann", "Ben")]),
        (called("Ann", BEN[:1]), [("Ann", "Ben")]),
        (called("Ann", BEN[10:]), [("Ann", "Ben")] * 10),
        (called("Ann", GUS), [("Ann", "")] * 20),
        (called("Ana", ANN[:10]), [("Ana", "Ann")] * 10),
        (called("Ana", ANN[10:]), [("Ana", "Ann")] * 10),
        (called("Ana", ANN[10:11]), [("Ana", "Ann")]),
        (called("Gus", FaceTable.concatenate([BEN[10:11], GUS[:2]])), [("Gus", "Ben")]),
    ],
)
def test_a_doubtful_photo_is_set_aside_and_changes_nothing_until_it_is_confirmed(faces, questions):
    gallery = edits.add(HOME, faces)
    assert list_questions(gallery) == questions
    assert len(Matcher(gallery).people) == 20 + len(faces) - len(questions)
    assert list_questions(edits.add(gallery, faces, confirmed=True)) == []


def test_a_model_without_scores_doubts_too():
    bare = replace(HOME, strangers=HOME.strangers[:0])
    assert list_questions(edits.add(bare, called("Ann", BEN[10:11]))) == [("Ann", "Ben")]
    assert list_questions(edits.add(bare, called("Ana", ANN[10:]))) == [("Ana", "Ann")] * 10


def test_merging_two_names_uses_the_photos_that_were_set_aside_once_each():
    merged = edits.merge(edits.add(HOME, called("Ana", ANN[5:15])), "ana", "ANN")
    assert (merged.photo_counts(), list_questions(merged)) == ({"Ann": 15, "Ben": 10}, [])
    assert merged.last_change == "Merged Ana into Ann."


NAMES, ROWS = st.sampled_from(["Ann", "ann", "Ben", "Cy"]), st.integers(0, len(EVERYONE) - 1)


@given(st.lists(st.tuples(st.integers(0, 5), NAMES, NAMES, ROWS), max_size=6))
def test_any_change_is_undone_whole_and_no_picture_is_lost_or_left(tmp_path_factory, steps):
    folder = GalleryFolder(tmp_path_factory.mktemp("edits"))
    folder.update(lambda old: edits.add(old, FaceTable.concatenate([ANN[:2], BEN[:2]])), BLANK)
    for kind, name, other, row in steps:
        ids = folder.read().people.ids[row % 4 :][:1]
        edit, *arguments = [
            (edits.add, called(name, EVERYONE[row : row + 2])),
            (edits.delete, name, ids),
            (edits.confirm, name, ids),
            (edits.move, name, ids, other),
            (edits.rename, name, other),
            (edits.merge, name, other),
        ][kind]
        with suppress(EditError):
            old, new = folder.update(lambda old: edit(old, *arguments))  # noqa: B023
            if not new.has_same_content(old):
                undone = folder.update(folder.undo)[1]
                assert undone.has_same_content(old)
                np.testing.assert_array_equal(undone.people.vectors, old.people.vectors)
                assert folder.update(folder.undo)[1].has_same_content(new)
                pictures = {path.stem for path in folder.path.glob("pictures/*")}
                assert pictures == {*old.people.ids, *new.people.ids}


def test_someone_who_is_left_only_in_undo_can_be_removed_and_a_stranger_to_it_cannot():
    folder = GalleryFolder(Path("gallery"))
    folder.update(lambda old: edits.add(old, FaceTable.concatenate([ANN[:1], BEN[:1]])), BLANK)
    folder.update(lambda old: edits.delete(old, "Ann", ANN[:1].ids))
    before = snapshot("gallery")
    folder.update(lambda old: folder.remove(old, ["Nobody"]))
    assert snapshot("gallery") == before
    folder.update(lambda old: folder.remove(old, ["Ann"]))
    everything = b"".join(snapshot("gallery").values())
    assert not any(
        trace in everything for trace in (b"Ann", ANN.vectors[0].tobytes(), ANN.pictures[0])
    )


@pytest.mark.parametrize("release", ["e6cfbdf", "e458da4"])
def test_a_released_gallery_can_be_edited_and_gains_its_pictures(release, capsys):
    shutil.copytree(Path(__file__).parents[1] / "released" / release / "gallery", "gallery")
    folder = GalleryFolder(Path("gallery"))
    first = folder.read()
    assert "(no picture)" in command(capsys, "faces", "photos", "Ann").out
    command(capsys, "faces", "rename", "Ann", "Anna")
    command(capsys, "faces", "undo")
    assert folder.read().has_same_content(first)
    folder.update(lambda old: edits.add(old, replace(first.people, pictures=ANN.pictures[:2])))
    assert "(no picture)" not in command(capsys, "faces", "photos", "Ann").out
    assert command(capsys, "faces", "undo").out == "Renamed Ann to Anna.\n"


@pytest.mark.filterwarnings("ignore:Ana and Ann look like one person")
def test_the_api_asks_edits_and_undoes():
    def register(name, photos, **more):
        files = {str(n): photo.read_bytes() for n, photo in enumerate(photos)}
        return door.post("/register", data={"userid": name} | more, files=files)

    def edit(route, status=200, **fields):
        return door.post(route, status, data=fields)

    with serving(tint_model()) as door:
        for name in ("Ann", "Bob"):
            assert register(name, [photo_of(name, n) for n in range(3)])["set_aside"] == []
        assert register("Ann", [photo_of("Ann", 0)])["added"] == 0
        (doubt,) = register("ann", [wrong := photo_of("Bob", 3)])["set_aside"]
        assert (doubt["looks_like"], door.names(wrong.read_bytes())) == ("Bob", ["Bob"])
        first, *others = edit("/photos", userid="Ann")["photos"]
        assert (first["id"], first["set_aside"], len(others)) == (doubt["id"], True, 3)
        assert first["picture"].startswith("data:image/jpeg;base64,/9j/")

        moved = edit("/photos/move", userid="Ann", ids=doubt["id"], to="bob")
        assert moved["message"] == "Moved 1 photo from Ann to Bob."
        edit("/photos/delete", userid="Ann", ids=",".join(photo["id"] for photo in others))
        assert door.client.get_registered_faces() == ["Bob"]
        assert "changed since" in edit("/undo", 400, revision=moved["revision"])["error"]
        assert edit("/undo")["message"] == "Undone: Deleted 3 photos of Ann."
        assert register("Ana", [photo_of("Ann", 4)], confirm="true")["set_aside"] == []
        assert "merge" in edit("/rename", 400, userid="Ana", to="Ann")["error"]
        assert "'to'" in edit("/merge", 400, userid="Ana")["error"]
        edit("/merge", userid="Ana", to="Ann")
        assert door.client.get_registered_faces() == ["Ann", "Bob"]


def test_kept_faces_are_bounded_in_number_and_age():
    kept, crop = KeptFaces(3, seconds=60), Image.new("RGB", (1, 1))
    faces = [KeptFace(crop, ANN.vectors[0], Match()) for _ in range(5)]
    kept.add(faces)
    faces[3].time -= 61
    kept.forget_old()
    assert kept.newest_first() == [faces[4], faces[2]]
