import pytest

from muskox.data.readers.folder import reader


@pytest.fixture(autouse=True)
def short_survey(monkeypatch):
    """The pictures here are grey, so looking for colour would decode each of them twice."""
    monkeypatch.setattr(reader, "_SURVEYED", 2)
