import json
from types import SimpleNamespace

import pytest

from muskox import MuskoxError, extras

GIT = {"url": "file:///src/muskox", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("origin", "line"),
    [
        (None, "pip install '.[slurm]', in a clone of muskox"),
        ({"url": "file:///a/m.whl"}, "pip install 'muskox[slurm] @ file:///a/m.whl'"),
        (
            {"url": "file:///src/muskox", "dir_info": {"editable": True}},
            "pip install --editable 'file:///src/muskox[slurm]'",
        ),
        (GIT, "pip install 'muskox[slurm] @ git+file://localhost/src/muskox@abc'"),
    ],
)
def test_a_missing_extra_names_the_line_that_installs_it(monkeypatch, origin, line):
    installed = SimpleNamespace(read_text=lambda name: origin and json.dumps(origin))
    monkeypatch.setattr(extras, "distribution", lambda name: installed)
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(MuskoxError, match="submitit is not installed") as refusal:
        extras.require("slurm")
    assert str(refusal.value).endswith(line)
