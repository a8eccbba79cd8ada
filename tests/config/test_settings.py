from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muskox import MuskoxError
from muskox.config import keys, recipes

CLEAN = 'rounds = 7\n[objective]\nname = "fatcc"\n[attack]\neps = 0.03137254901960784\n'


def from_text(text):
    Path("a.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return recipes.load("a.toml")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.03137254901960784", '"8/255"'),
        CLEAN.replace("0.03137254901960784", '" 8 / 255 "'),
        CLEAN.replace('"fatcc"', '"FatCC"'),
        CLEAN.replace("[attack]", "[Attack]").replace("7\n", '"7"\n', 1),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_settings(text):
    assert from_text(text) == from_text(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("round = 3", "Did you mean 'rounds'"),
        ("eps = 0.1", "Did you mean 'attack.eps'"),
        ("[data]\nrounds = 3", "Did you mean 'rounds'"),
        ("[atack]\nsteps = 3", "Did you mean 'attack.steps'"),
        ("[training]\nlearning_rate = 1", "Did you mean 'training.lr'"),
        ('model = "cnn"', "section.*model.name"),
        ('[objective]\nname = "fatc"', "Did you mean 'fatcc'"),
        ('preset = "fatcc-minst"', "Did you mean 'fatcc-mnist'"),
        ("[attack]\neps = 8", "Did you mean 8/255"),
        ("[attack]\neps = 1", "Did you mean 1/255"),
        ("[attack]\neps = -0.1", "negative.*8/255"),
        ("[attack]\neps = 8/255", 'eps = "8/255"'),
        ("[attack]\neps = nan", "not a number"),
        ("[schedule]\nabr = 50", "Did you mean 50%"),
        ("rounds = true", "whole number"),
        ("rounds = 2.5", "whole number"),
        ("rounds = 1\nRounds = 2", "twice"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="nested"),
        pytest.param("#" * 1_000_001, "limit", id="large"),
        ("\n", "is empty"),
    ],
)
def test_a_mistake_names_its_cause_and_remedy(text, message):
    with pytest.raises(MuskoxError, match=message):
        from_text(text)


def test_set_overrides_a_file_which_overrides_its_preset(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.toml").write_text(
        'preset = "flats"\nrounds = 3\nseed = 4\ndata.source = "faces"'
    )
    changes = recipes.parse_assignments(
        ["seed=5", "schedule.abr=25%", "evaluation.augment=bright+dark", "image_size=32x48"]
    )
    found = recipes.load("in/a.toml", changes)
    assert (found.rounds, found.seed, found.schedule.n_a, found.schedule.abr) == (3, 5, 3, 0.25)
    assert (found.evaluation.augment, found.image_size) == (["bright", "dark"], [32, 48])
    assert found.data.source == str(tmp_path / "in" / "faces")


@pytest.mark.parametrize("name", recipes.presets())
def test_a_printed_preset_reads_back_the_same(name):
    assert from_text(recipes.to_toml(recipes.load(name), name)) == recipes.load(name)


@given(
    st.floats(0, 0.99),
    st.text(
        st.characters(exclude_categories=["Cs"], exclude_characters="\0\b\t\n\f\r"), max_size=20
    ),
)
def test_written_settings_read_back_exactly(eps, name):
    settings = recipes.load(None, {"attack.eps": eps, "data.source": f"/{name}x"})
    assert from_text(recipes.to_toml(settings, "")) == settings


@pytest.mark.parametrize("key", keys.fields())
def test_any_value_is_taken_or_refused_plainly(key):
    for value in ("", "x", "1/0", -1, 1e400, 10**400, [], [[1]], {"a": 1}, None, True, "\0"):
        try:
            taken = keys.table(recipes.load(None, {key: value}))[key]
        except MuskoxError as error:
            refusal = str(error)
        else:
            refusal = None
            assert keys.table(keys.build({key: taken}))[key] == taken
        assert refusal is None or key in refusal


@pytest.mark.parametrize(
    ("changes", "head"),
    [
        ({"rounds": 2}, "unit"),
        ({"model.name": "resnet18"}, "unit"),
        ({"model.name": "cnn"}, "auto"),
        ({"model.start": "earlier"}, "auto"),
        ({"model.name": "cnn", "model.head": "unit"}, "unit"),
    ],
)
def test_a_recipes_unit_head_replaces_no_other_networks_layer(changes, head):
    Path("a.toml").write_text('[model]\nname = "resnet18"\nhead = "unit"')
    assert recipes.load("a.toml", changes).model.head == head


def test_a_file_that_an_earlier_release_printed_still_loads():
    assert from_text('edition = "auto"\n' + CLEAN) == from_text(CLEAN)


def test_a_recipe_tells_what_was_typed_from_what_its_preset_gave():
    Path("a.toml").write_text('preset = "flats"\nrounds = "3"')
    recipe = recipes.read("a.toml", {"attack.eps": "4/255"})
    assert (recipe.preset, recipe.typed) == ("flats", {"rounds": 3, "attack.eps": 4 / 255})
