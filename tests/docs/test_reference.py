"""The manual's links lead somewhere, and its reference agrees with the product."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest

import muskox
from muskox.config import keys, names, options, recipes
from muskox.methods import registry
from tests.docs import pages
from tests.docs.command_lines import MUSKOX, PROJECT


def leaves(command=MUSKOX, name="muskox"):
    if not hasattr(command, "commands"):
        return {name: command}
    found = (leaves(inner, f"{name} {word}") for word, inner in command.commands.items())
    return {name: leaf for each in found for name, leaf in each.items()}


def flags(command):
    every = (flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
    return {flag for flag in every if flag.startswith("--")}


def section(page, title):
    return pages.read(page).split(f"\n### `{title}`\n")[1].split("\n#")[0]


@pytest.mark.parametrize("page", pages.PAGES)
def test_links_and_anchors_resolve(page):
    for link in pages.links(page):
        if "://" not in link:
            file, _, anchor = link.partition("#")
            target = (pages.ROOT / Path(page).parent / (file or Path(page).name)).resolve()
            assert target.exists(), link
            assert not anchor or anchor in pages.anchors(target), link


def test_the_readme_links_every_page():
    assert set(pages.PAGES[1:]) <= set(pages.links("README.md"))


def test_every_setting_and_option_is_listed_with_its_default():
    rows = re.findall(r"(?m)^\| `([\w.]+)` \| (?:`(.*?)` )?\|", pages.read("docs/settings.md"))
    assert sorted(key for key, _ in rows) == sorted(registry.defaults())
    shown = {key: options.parse_value(default) if default else None for key, default in rows}
    assert shown == registry.defaults()


@pytest.mark.parametrize("page", pages.PAGES)
def test_the_settings_extras_and_commands_in_the_text_exist(page):
    sections = "|".join({key.partition(".")[0] for key in keys.fields() if "." in key})
    for span in pages.code_spans(page):
        for key in re.findall(rf"(?:^|--set )((?:{sections})\.\w+) ?=", span):
            assert key in registry.defaults(), span
        for name, command in leaves().items():
            if span.startswith(f"{name} "):
                assert set(re.findall(r"--[\w-]+", span)) <= flags(command), span
    extras = re.findall(r"`(\w+)` extra|pip install '\.\[(\w+)\]'", pages.read(page))
    assert {first or second for first, second in extras} <= PROJECT["optional-dependencies"].keys()


@pytest.mark.parametrize(
    ("page", "listed"),
    [
        ("docs/training.md", recipes.presets()),
        ("docs/training.md", names.BUILT_IN["model.name"]),
        ("docs/methods.md", names.BUILT_IN["objective.name"]),
        ("docs/methods.md", names.BUILT_IN["attack.name"]),
        ("docs/methods.md", names.BUILT_IN["server.aggregator"]),
        ("docs/evaluation.md", names.BUILT_IN["evaluation.attacks"]),
        ("docs/data.md", recipes.DATA_SETS),
    ],
)
def test_every_preset_and_built_in_name_is_listed(page, listed):
    assert set(listed) <= set(pages.code_spans(page))


@pytest.mark.parametrize("name", leaves())
def test_every_command_is_listed_with_its_flags(name):
    text = section("docs/commands.md", " ".join(name.split()[:2]))
    assert f"`{name}" in text
    assert flags(leaves()[name]) <= set(re.findall(r"--[\w-]+", text))


def test_every_public_name_is_listed_with_its_arguments_and_fields():
    page = "docs/commands.md"
    assert [name for name in muskox.__all__ if f"`muskox.{name}" not in pages.read(page)] == []
    for function in (muskox.train, muskox.evaluate, muskox.run_sweep):
        listed = re.findall(r"`(\w+)`", section(page, f"muskox.{function.__name__}"))
        assert inspect.signature(function).parameters.keys() <= set(listed)
    listed = re.findall(r"`(\w+)`", section(page, "muskox.Run"))
    assert {each.name for each in fields(muskox.Run)} <= set(listed)
