"""What a TOML file's mistakes are blamed on, and the limits on its shape."""

import tomllib
from pathlib import Path

import pytest

from muskox import MuskoxError
from muskox.config import recipes
from muskox.config.toml_file import MAX_KEY_PARTS, read_toml


def read(text):
    Path("a.toml").write_bytes(text.encode())
    return read_toml(Path("a.toml"))


def refusal(text):
    Path("a.toml").write_bytes(text.encode())
    with pytest.raises(MuskoxError) as caught:
        recipes.load("a.toml")
    return str(caught.value)


@pytest.mark.parametrize("place", ["{} = 1", "[{}]", "[[{}]]", "x = {{ {} = 1 }}", "{}"])
@pytest.mark.parametrize("part", ["a.", '"a".', "'#'.", "a \t. ", '"\\"".', '"".', "1."])
def test_a_key_with_many_dots_never_reaches_the_parser(monkeypatch, place, part):
    monkeypatch.delattr(tomllib, "loads")
    assert f"limit of {MAX_KEY_PARTS}" in refusal(place.format(part * 40_000 + "z"))


@pytest.mark.parametrize(
    "text",
    [
        "a = " + "{b.b.b.b.b.b.b.b = " * 100 + "1" + "}" * 100,
        "a = " + "[" * 100 + "]" * 100,
        "a = " + "{b = " * 5000,
        "[model.options]\na = " + "{b.b.b.b.b.b.b.b.b.b = " * 150 + "1" + "}" * 150,
    ],
    ids=["inline", "arrays", "unclosed", "option"],
)
def test_deep_nesting_is_refused_plainly(text):
    assert "a.toml" in refusal(text)


def test_the_limit_is_exact_and_spares_lists_of_numbers():
    assert read("a." * (MAX_KEY_PARTS - 1) + "a = 1")
    assert "limit" in refusal("a." * MAX_KEY_PARTS + "a = 1")
    assert read(f"c = [{'0.5, ' * 1000}]") == {"c": [0.5] * 1000}


@pytest.mark.parametrize("piece", ['\\"', '"""\\', ". ", "1", "1.", "a\\", " ", "1/"])
@pytest.mark.parametrize("start", ["a = ", 'a = "'])
def test_a_long_broken_line_gets_a_short_message(start, piece):
    assert len(refusal(start + piece * 100_000)) < 1000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rounds\u00a0= 3", r"rounds\xa0= 3"),
        ("seed = 1\r\n\u00a0\u00a0rounds = 3\r\n", r"\xa0\xa0rounds"),
        ("rounds = 3\u200b\n", r"3\u200b"),
        ("```toml\nrounds = 3\n```\n", "```toml"),
        ("name = \u201cfedpgd\u201d\n", r"\u201cfedpgd"),
        ("eps = 8/255", 'eps = "8/255"'),
        ("name = fedpgd # ours", "need straight quotes"),
        ('data.source = "C:\\Users\\me"', "single quotes"),
        ('data.source = "C:\\faces\\train"', "single quotes"),
        ('data.source = "..\\new"', "single quotes"),
        ('model.start = "runs\\best"', "single quotes"),
        ("rounds = " + "9" * 5000, "4300 digits"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_mistake_shows_its_cause(text, cause):
    assert cause in refusal(text)


@pytest.mark.parametrize("text", ["rounds 3", "[attack", "rounds = 1\nrounds = 2", "flip = True"])
def test_the_parsers_own_words_are_given(text):
    with pytest.raises(tomllib.TOMLDecodeError) as parser:
        tomllib.loads(text)
    assert refusal(text).startswith(f"a.toml is not valid TOML: {parser.value}")


def test_paths_that_are_written_properly_are_read():
    text = 'a = \'C:\\faces\'\nb = "C:\\\\caf\\u00e9\\\\new" # "C:\\faces"'
    assert read(text) == {"a": "C:\\faces", "b": "C:\\caf\u00e9\\new"}
