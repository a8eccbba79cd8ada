"""Each page's blocks, in order and as written: the test that users' programs still work."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
import tomllib
import warnings
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from muskox import MuskoxWarning
from muskox.config import names
from muskox.faces.models import card
from muskox.federation.site import policy
from tests.docs import command_lines, inputs, pages, scale
from tests.support.hub import publish_photo_models

OTHER_PROGRAMS = {"(umask", "cp", "curl", "docker", "env", "pip", "python3", "useradd"}
OTHER_PROGRAMS |= {"flower-supernode", "flwr"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    with warnings.catch_warnings(action="ignore"):
        inputs.write_all(folder, folder / "downloads")
    return folder


@pytest.fixture
def reader(originals, tmp_path, monkeypatch):
    """A reader's working folder, with their data and no network."""
    shutil.copytree(originals, tmp_path, copy_function=os.link, dirs_exist_ok=True)
    monkeypatch.setenv("MUSKOX_DATA", str(tmp_path / "downloads"))
    for name in [name for name in sys.modules if name.partition(".")[0] == "examples"]:
        monkeypatch.delitem(sys.modules, name)
    scale.scale_down(monkeypatch)
    scale.go_offline(monkeypatch, tmp_path / "hub")
    publish_photo_models(monkeypatch, tmp_path / "hub")
    scale.clear_caches()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with warnings.catch_warnings(action="ignore", category=MuskoxWarning):  # of such poor models
        yield
    signal.signal(signal.SIGTERM, on_sigterm)
    scale.clear_caches()


def follow(blocks):
    variables, printed = inputs.variables(), ""
    with ExitStack() as services:
        for block in blocks:
            try:
                if block.mark == "serves":
                    services.enter_context(command_lines.serving(*pages.commands(block.code)))
                else:
                    printed = _follow(block, variables, printed)
            except BaseException as error:
                error.add_note(f"In the block at {block.place}")
                raise


def _follow(block, variables, printed_before):
    assert block.mark in {"", "makes", "prints", "answers", "not run"}
    if block.mark == "not run":
        assert block.detail, "Say why it cannot run."
        _parse(block)
        return ""
    printed = ""
    if block.file_name:
        Path(block.file_name).write_text(block.code, "utf-8")
    if block.language == "sh":
        printed = "".join(map(command_lines.run, pages.commands(block.code)))
    elif block.language == "python":
        exec(compile(block.code, block.place, "exec"), variables)
    elif block.mark == "answers":
        shown, real = map(json.loads, (block.code, printed_before))
        assert shown.keys() <= real.keys()
        assert {row["class"] for row in shown["top"]} == {row["class"] for row in real["top"]}
    elif block.language == "toml":
        _load_toml(block)
    else:
        assert block.language == "text", "Give the block a language, or mark it."
    if block.mark == "makes":
        assert [path for path in block.detail.split() if not Path(path).exists()] == []
    if block.mark == "prints":
        shown, real = (re.sub(r"\d[\d,.]*", "N", each) for each in (block.code, printed_before))
        assert set(shown.splitlines()) <= set(real.splitlines())
    return printed


def _parse(block):
    if block.language == "yaml":
        assert yaml.safe_load(block.code)
    else:
        assert block.language == "sh", "Only commands and other programs' files may go unrun."
        lines = pages.commands(block.code)
        unknown = [words for words in lines if not command_lines.parse(words)]
        assert {words[0] for words in unknown} <= OTHER_PROGRAMS


def _load_toml(block):
    content, path = tomllib.loads(block.code), Path(block.file_name or "block.toml")
    path.write_text(block.code, "utf-8")
    if path.name == "pyproject.toml":
        assert [*content["project"]["entry-points"]] == [names.GROUP]
    elif path.name == "policy.toml":
        policy.read_policy(path)
    elif path.name.endswith(".card.toml"):
        card.read(path)
    elif content.keys() & {"grid", "table"}:
        command_lines.run(["muskox", "sweep", path.name, "--list"])
    else:
        command_lines.check_settings(path, {})


@pytest.mark.parametrize("page", pages.PAGES)
def test_a_reader_can_follow_the_page(page, reader):
    follow(pages.blocks(page))


def test_the_command_of_the_example_service_parses():
    unit = pages.read("examples/muskox-site.service")
    assert command_lines.parse(shlex.split(re.search(r"ExecStart=(.*)", unit)[1]))


def test_the_commands_of_the_containers_parse():
    services = yaml.safe_load(pages.read("deploy/compose.yaml"))["services"]
    for service in services.values():
        script = (
            service["command"][0] if "entrypoint" in service else f"muskox {service['command']}"
        )
        lines = re.findall(r"(?m)(?:^|\|\| )(muskox .*)", script)
        assert {command_lines.parse(shlex.split(line)) for line in lines} == {True}
    extras = re.search(r"/source\[(.*)\]", pages.read("Containerfile"))[1].split(",")
    assert set(extras) <= command_lines.PROJECT["optional-dependencies"].keys()


@pytest.mark.parametrize(
    ("language", "code", "mark", "detail"),
    [
        ("sh", "muskox presets --colour", "", ""),
        ("sh", "muskox train --set rounds=many", "", ""),
        ("sh", "ls", "", ""),
        ("sh", "muskox presets", "makes", "presets.txt"),
        ("sh", "muskox federation serve --quorom 2", "not run", "why"),
        ("sh", "muskox federation serve --set objective.alhpa=2", "not run", "why"),
        ("sh", "KEY=1 muskox faces serve", "not run", "why"),
        ("sh", "muskox train robust-nothing", "not run", "why"),
        ("sh", "muskx train", "not run", "why"),
        ("sh", "muskox sweep no-study", "not run", "why"),
        ("sh", "make bench ARGS=--nothing", "not run", "why"),
        ("sh", "pip install '.[nothing]'", "not run", "why"),
        ("python", "import muskox; muskox.nothing", "", ""),
        ("toml", "[attack]\nepss = 0.1", "", ""),
        ("text", "Images   1", "prints", ""),
    ],
)
def test_a_wrong_block_is_caught(language, code, mark, detail, reader):
    with pytest.raises(BaseException, match="In the block at here"):
        follow([pages.Block("here", language, code, mark, detail)])
