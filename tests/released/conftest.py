from pathlib import Path

import pytest

from tests.released import harness


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    """Puts the release's files in the working folder, and gives what it made of them itself."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MUSKOX_DATA", str(tmp_path / "data-home"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse_download)
    found = harness.RELEASES[release]
    harness.unpack(Path(__file__).parent / release, found["scratch"])
    harness.write_pictures()
    return found


def refuse_download(*arguments, **_):
    pytest.fail(f"Stored data must open without a download, and this asked for {arguments}.")
