import json
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import assume, given
from hypothesis import strategies as st

from muskox import MuskoxError
from muskox.faces.gallery import contents, edits
from muskox.faces.gallery.contents import Gallery
from muskox.faces.gallery.faces import check_name
from muskox.faces.gallery.folder import GalleryFolder
from tests.support.common import snapshot
from tests.support.faces_support import OWN_FILES, called, crowd

BLANK = Gallery("a" * 64, "first.onnx")
WRITER = """
import os, signal, sys
from pathlib import Path
import numpy as np
from muskox.faces.gallery import edits
from muskox.faces.gallery.contents import Gallery
from muskox.faces.gallery.faces import FaceTable
from muskox.faces.gallery.folder import GalleryFolder

name, count, fate = sys.argv[1:]
if fate == "killed":  # with the new file written, and the lock held
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
print(flush=True)
sys.stdin.read()
for number in range(int(count)):
    one = np.eye(32, dtype=np.float32)[[number]]  # equal embeddings would be one photo
    names, no, picture = np.array([name], object), one[:, 0] < 0, np.array([b"picture"], object)
    face = FaceTable(names, one, one[:, 0], np.array([number]), no, no, picture)
    GalleryFolder(Path("gallery")).update(lambda old: edits.add(old, face), Gallery("a" * 64, ""))
"""


@pytest.fixture
def folder():
    return GalleryFolder(Path("gallery"))


def enrol(folder, faces):
    return folder.update(lambda old: edits.add(old, faces), BLANK)[1]


def writer(*arguments):
    command = [sys.executable, "-c", WRITER, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


@given(name=st.text(max_size=30) | st.sampled_from(["../../x", "/etc/x", "C:\\x", "<b>", "CON"]))
def test_any_name_is_kept_as_text_and_never_becomes_a_path(tmp_path_factory, name):
    try:
        name = check_name(name)
    except MuskoxError:
        assume(False)
    root, faces = tmp_path_factory.mktemp("names"), called(name, crowd(1, 2, seed=1))
    folder = GalleryFolder(root / "gallery")
    enrol(folder, faces)
    assert [*folder.read().people.names] == [name, name]
    np.testing.assert_array_equal(folder.read().people.vectors, faces.vectors)
    assert all(re.fullmatch(OWN_FILES, path.name) for path in snapshot(root))


@pytest.mark.parametrize("name", ["", " ", "Unknown", "a\nb", "a\x1b[2J", "\udcff", "x" * 201])
def test_a_name_that_would_mislead_is_refused(name):
    with pytest.raises(MuskoxError, match="name"):
        check_name(name)


def test_enrolling_appends_and_one_person_has_one_spelling(folder):
    faces = crowd(1, 3, seed=1)
    enrol(folder, called(check_name("Zoe\u0308 B"), faces[:2]))
    enrol(folder, called("ZOË  b", faces[1:]))
    assert [*folder.read().people.names] == ["Zoë B"] * 3


def test_only_its_owner_can_read_it(folder):
    enrol(folder, crowd(1, 1, seed=1))
    assert folder.path.stat().st_mode & 0o077 == 0
    assert {path.stat().st_mode & 0o077 for path in folder.path.rglob("[!.]*")} == {0}


def test_concurrent_writers_lose_nothing_and_a_reader_never_fails(folder):
    writers = [writer(name, 15, "lives") for name in "abcd"]
    for process in writers:
        process.stdout.readline()
    for process in writers:
        process.stdin.close()
    counts = [0]
    while any(process.poll() is None for process in writers):
        counts.append(len(folder.read(BLANK).people))
    assert counts == sorted(counts)
    assert [process.returncode for process in writers] == [0] * 4
    assert sorted(folder.read().people.names) == sorted("abcd" * 15)


def test_a_kill_keeps_the_gallery_and_removing_leaves_no_byte_of_a_person(folder):
    secret, other = called("Ann Secret", crowd(1, 3, seed=1)), crowd(1, 3, seed=2)
    enrol(folder, secret)
    folder.update(lambda old: replace(edits.add(old, other), strangers=secret))
    killed = writer("Bob", 1, "killed")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    assert set(folder.read().people.names) == {"Ann Secret", "2-0"}

    traces = [b"Ann Secret", secret.vectors[0].tobytes(), secret.digests[0].tobytes()]
    holders = [c for c in snapshot(folder.path).values() if all(trace in c for trace in traces)]
    assert len(holders) == 3  # the gallery, its undo, and the copy that the killed writer left
    traces += [*secret.pictures]
    assert all(trace in b"".join(snapshot(folder.path).values()) for trace in traces)
    folder.update(lambda old: folder.remove(old, ["ann secret"]))
    everything = b"".join(snapshot(folder.path).values())
    assert not any(trace in everything for trace in traces)
    np.testing.assert_array_equal(folder.read().people.vectors, other.vectors)


def test_removing_a_person_removes_the_stranger_that_they_once_were(folder):
    strangers = crowd(2, 3, seed=1)
    both = replace(BLANK, people=called("Ann", strangers[:1]), strangers=strangers)
    assert [*folder.remove(both, ["Ann"]).strangers.names] == ["1-1"] * 3
    assert [*folder.remove(both, ["1-0"]).people.names] == ["Ann"]


def test_another_users_gallery_is_not_taken_for_a_damaged_one(folder, monkeypatch):
    def denied(*_):
        raise PermissionError(13, "Permission denied")

    enrol(folder, crowd(1, 1, seed=1))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", denied)
        with pytest.raises(MuskoxError, match="as the same user"):
            folder.read(BLANK)


def test_the_last_person_can_be_removed_and_another_enrolled(folder):
    enrol(folder, crowd(1, 2, seed=1))
    folder.update(lambda old: folder.remove(old, ["1-0"]))
    assert len(folder.read().people) == 0
    assert len(enrol(folder, crowd(1, 2, seed=2)).people) == 2


def test_a_full_disk_loses_nothing(folder, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    enrol(folder, crowd(1, 2, seed=1))
    before = snapshot(folder.path)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(MuskoxError, match="No space left"):
        enrol(folder, crowd(1, 2, seed=2))
    assert snapshot(folder.path) == before


def test_another_model_a_newer_format_and_damage_are_refused_and_left_alone(folder):
    enrol(folder, crowd(1, 2, seed=1))
    with pytest.raises(MuskoxError, match=r"another model: first\.onnx"):
        folder.update(lambda old: old, Gallery("b" * 64, "second.onnx"))
    file = folder.path / "gallery.safetensors"
    for content, message in [
        (file.read_bytes()[:-9], "Restore it"),
        (b"", "Restore it"),
        (safetensors.numpy.save({}), "Restore it"),
        (safetensors.numpy.save({}, {"muskox": json.dumps({"format": 3})}), "Upgrade muskox"),
    ]:
        file.write_bytes(content)
        with pytest.raises(MuskoxError, match=message):
            enrol(folder, crowd(1, 2, seed=2))
        assert file.read_bytes() == content


def test_a_folder_of_other_files_is_not_made_a_gallery(folder):
    folder.path.mkdir()
    (folder.path / "holiday.jpg").touch()
    with pytest.raises(MuskoxError, match="holds other files"):
        enrol(folder, crowd(1, 1, seed=1))
    assert len(snapshot(folder.path)) == 1


def test_a_users_own_pictures_in_the_folder_are_never_deleted(folder):
    (mine := folder.path / "pictures" / "holiday.jpg").parent.mkdir(parents=True)
    mine.touch()
    enrol(folder, crowd(1, 1, seed=1))
    folder.update(lambda old: folder.remove(old, ["1-0"]))
    assert [*mine.parent.iterdir()] == [mine]


def test_the_limits_on_people_and_faces_hold():
    assert len(edits.add(BLANK, crowd(contents.MAX_PEOPLE, 1, seed=1)).people) == 1000
    with pytest.raises(MuskoxError, match="1,001 people, past"):
        edits.add(BLANK, crowd(contents.MAX_PEOPLE + 1, 1, seed=1))
    with pytest.raises(MuskoxError, match="20,001 faces, past"):
        edits.add(BLANK, crowd(1, contents.MAX_FACES + 1, seed=1))
