"""Reading sweep files, and which runs they ask for. Nothing is trained."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muskox.config import keys, recipes
from muskox.errors import MuskoxError
from muskox.sweep.execute import jobs
from muskox.sweep.folder import SweepFolder
from muskox.sweep.spec import grids, plans, run_specs, snapshot, study_file


def plan(text, name="mine.toml", **options):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, "utf-8")
    return plans.plan(study_file.load(name), plans.SweepRequest(**options))


def specs(planned):
    return {(*row.labels, spec.training["seed"]): spec for _, row, spec in planned.wanted()}


def runs(planned):
    return jobs.make_jobs(planned, SweepFolder(None))


GRID = """
preset = "fatcc-mnist"
seeds = 2
rounds = 7

[grid]
objective.name = ["fedpgd", "fatcc"]
objective.alpha = [1, 5]
"""


def test_a_grid_is_every_combination_over_the_preset():
    found = specs(plan(GRID))
    assert len(found) == 8
    settings = found["fatcc", "5", 1].training
    assert (settings["objective.alpha"], settings["rounds"], settings["attack.steps"]) == (5, 7, 15)


def test_a_setting_without_effect_makes_no_second_run():
    assert len(runs(plan(GRID))) == 2 * 3


def test_every_row_gets_one_seed_before_any_gets_two():
    assert [seed for *_, seed in specs(plan(GRID))] == [0] * 4 + [1] * 4


def test_named_choices_and_axes_that_move_together():
    found = specs(
        plan("""
        [axes.Method]
        Plain = { objective.name = "fst" }
        Published = { preset = "fatcc-fashion", training.lr = 0.5 }
        [grid]
        "Method, rounds" = [["Plain", 3], ["published", 4]]
        """)
    )
    assert list(found) == [("Plain", "3", 0), ("Published", "4", 0)]
    settings = found["Published", "4", 0].training
    assert (settings["data.source"], settings["training.lr"]) == ("fashion-mnist", 0.5)
    assert settings["rounds"] == 4


def test_a_printed_preset_is_a_sweep_of_one_run():
    text = recipes.to_toml(recipes.load("fatcc-mnist", {"seed": 4}))
    assert list(specs(plan('edition = "auto"\n' + text))) == [(4,)]  # as e458da4 printed it
    assert list(specs(plan(text))) == [(4,)]


def test_paths_are_relative_to_the_file(tmp_path):
    Path("elsewhere").mkdir()
    Path("elsewhere/recipe.toml").write_text("rounds = 11")
    text = 'preset = "recipe.toml"\ngrid.data.source = ["a.npz", "MNIST"]'
    found = specs(plan(text, "elsewhere/mine.toml"))
    assert found["a.npz", 0].training["data.source"] == str(tmp_path / "elsewhere" / "a.npz")
    assert found["MNIST", 0].training["data.source"] == "mnist"
    assert found["MNIST", 0].training["rounds"] == 11


def test_a_file_saved_by_notepad_works():
    assert len(specs(plan("\ufeff" + GRID.replace("\n", "\r\n")))) == 8


@pytest.mark.parametrize(
    ("changes", "same_run", "same_score"),
    [
        ({"evaluation.samples": 500}, True, False),
        ({"evaluation.suite": "standard"}, True, False),
        ({"evaluation.last": 5}, True, True),
        ({"device": "cpu", "workers": 3, "evaluation.every": 0}, True, True),
        ({"attack.eps": "3/10", "training.lr": "1%"}, True, True),
        ({"rounds": 8}, False, True),
        ({"attack.eps": 0.2}, False, True),
    ],
)
def test_what_a_change_makes_new(changes, same_run, same_score):
    before, after = (specs(plan(GRID, changes=each))["fatcc", "5", 0] for each in ({}, changes))
    assert (before.run_key == after.run_key) == same_run
    assert (before.scoring == after.scoring) == same_score


def test_a_run_from_before_a_setting_existed_is_still_found():
    spec = specs(plan(GRID))["fatcc", "5", 0]
    older = {key: value for key, value in spec.training.items() if key != "server.momentum"}
    assert older != spec.training
    assert snapshot.current().key(run_specs.drop_unread(older)) == spec.run_key


@given(st.integers(1, 200), st.integers(1, 300), st.integers(0, 300))
def test_the_scored_rounds_end_with_the_last(total, last, by_round):
    settings = keys.build({"rounds": total, "evaluation.last": last})
    rounds = run_specs.make_spec(settings, by_round).rounds
    assert rounds == tuple(sorted(set(rounds)))
    assert rounds[0] >= 1
    assert rounds[-1] == total
    if not by_round:
        assert len(rounds) == min(last, total) == total - rounds[0] + 1


@pytest.mark.parametrize(
    ("only", "rows"),
    [
        (["objective.name=FatCC"], [("fatcc", "1"), ("fatcc", "5")]),
        (["alpha=5.0", "name=fedpgd"], [("fedpgd", "5")]),
        (["alpha=1,5", "name=fedpgd"], [("fedpgd", "1"), ("fedpgd", "5")]),
        (["alpha=1", "alpha=5", "name=fatcc"], [("fatcc", "1"), ("fatcc", "5")]),
    ],
)
def test_only(only, rows):
    planned = plan(GRID, only=only, seeds="1")
    assert [key[:-1] for key in specs(planned)] == rows
    assert len(planned.tables[0][1]) == 4


@pytest.mark.parametrize(
    ("value", "seeds"),
    [(3, (0, 1, 2)), ("2", (0, 1)), ("10-12", (10, 11, 12)), ("5,0,5", (5, 0)), ([7], (7,))],
)
def test_seeds(value, seeds):
    assert grids.parse_seeds(value) == seeds


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "many", "5-2", "0-99999999999", [], [-1], ","])
def test_bad_seeds(value):
    with pytest.raises(MuskoxError, match="Give a count"):
        grids.parse_seeds(value)


TWO_SETS = 'grid.preset = ["fatcc-mnist", "fatcc-cifar10"]'


def test_a_file_takes_the_place_of_one_data_set_and_its_share(tmp_path):
    planned = plan(TWO_SETS, data=["CIFAR-10=part.npz"])
    mnist, cifar = (spec.training for spec in specs(planned).values())
    assert (mnist["data.source"], mnist["data.share"]) == ("mnist", 0.1)
    assert cifar["data.source"] == str(tmp_path / "part.npz")
    assert (cifar["data.share"], cifar["data.validation"]) == (1, 0)
    assert planned.changes == ["--data CIFAR-10=part.npz"]


def test_a_file_leaves_validation_images_where_they_are_scored():
    planned = plan(TWO_SETS, data=["cifar10=part.npz"], changes={"evaluation.on": "Validation"})
    assert specs(planned)["fatcc-cifar10", 0].training["data.validation"] == 0.1


def test_plain_data_goes_where_the_study_names_none():
    Path("lr=3").mkdir()
    found = specs(plan('grid.preset = ["fatcc-mnist", "flats"]', data=["lr=3"]))
    assert [Path(spec.training["data.source"]).name for spec in found.values()] == ["mnist", "lr=3"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("[grid]\ntraining.lrr = [1]", {}, "Did you mean 'training.lr'"),
        ("[grid]\nrounds = 3", {}, "needs a list of values"),
        ("[grid]\nrounds = []", {}, "needs a list of values"),
        ("[grid]\nrounds = [1, 1]", {}, "'1' twice"),
        ("[grid]\nrounds = [1, 0]", {}, "rounds: .* greater than or equal to 1"),
        ("[grid]\nseed = [1, 2]", {}, r"seeds = \[0, 1, 2\]"),
        ("[grid]\nseeds = [1, 2]", {}, r"seeds = \[0, 1, 2\]"),
        ('[grid]\n"rounds, clients" = [[1, 2], [3]]', {}, "needs 2 values"),
        ('[grid]\nrounds = [1]\n"rounds, clients" = [[1, 2]]', {}, "'rounds' twice"),
        ('[axes.M]\nFatCC = {}\n[grid]\nM = ["Fat"]', {}, "Did you mean 'FatCC'"),
        ("[grids]\nrounds = [1]", {}, "Did you mean 'grid'"),
        ("grid = 3", {}, "must be a table"),
        ('measures = ["AutoAtack"]', {}, "Did you mean 'AutoAttack'"),
        ("[table]\nrounds = 1", {}, "double brackets"),
        ('[[table]]\nname = "../up"', {}, "goes into file names"),
        ('[[table]]\nname = "a"\n[[table]]\nname = "A"', {}, "Two tables"),
        ("[[table]]\nseeds = 2", {}, "for the whole file"),
        ("grid.rounds = [1]\n[[table]]", {}, "outside the tables"),
        ('grid.rounds = [1]\npublished = {measures = ["Clean"], rows = [[2, 50]]}', {}, "no row"),
        ('published = {measures = ["Clean"], rows = [["high"]]}', {}, "not a figure"),
        ('published = {measures = ["Clean"], rows = [[]]}', {}, "needs 1 figure"),
        (f"[grid]\nrounds = {[*range(1, 200)]}\nclients = {[*range(1, 200)]}", {}, "limit"),
        (GRID, {"seeds": "5000"}, "at most 10,000"),
        (GRID, {"seeds": "2", "changes": {"seed": 1}}, "Keep one"),
        (GRID, {"changes": {"objective.alpha": 3}}, "would undo the axis"),
        ("[grid.M]\nA = {rounds = 1}\nB = {rounds = 2}", {"changes": {"rounds": 3}}, "would undo"),
        ("[grid.M]\nA = {}\nB = {clients = 1}", {"changes": {"clients": "1"}}, "would undo"),
        (GRID, {"only": ["fatcc"]}, "AXIS=VALUE"),
        (GRID, {"only": ["beta=1"]}, "no axis 'beta'"),
        (GRID, {"only": ["name=fatc"]}, "Did you mean 'fatcc'"),
        (
            'grid."rounds, clients" = [[1, 2], [3, 4]]',
            {"only": ["rounds=1", "clients=4"]},
            "No row",
        ),
        (TWO_SETS, {"data": ["part.npz"]}, "--data cifar10=PATH"),
        (TWO_SETS, {"data": ["cifar100=part.npz"]}, "Did you mean 'cifar10'"),
        (TWO_SETS, {"changes": {"data.source": "mnist"}}, "Use --data"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_refused(text, options, message):
    with pytest.raises(MuskoxError, match=message):
        plan(text, **options)


_VALUES = st.recursive(
    st.sampled_from([0, 2, -1, 0.5, True, "", "Clean", "fatcc", "a,b", "a\0"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    *("grid", "axes", "table", "seeds", "published", "rows", "measures", "gaps"),
                    *("row", "over", "name", "preset", "rounds", "data.source", "by_round"),
                ]
            ),
            inner,
            max_size=3,
        )
    ),
)


@given(st.dictionaries(st.sampled_from(["grid", "table", "axes", "gaps", "published"]), _VALUES))
def test_any_file_gives_a_plan_or_a_message(values):
    import tomli_w

    try:
        assert any(plan(tomli_w.dumps(values)).wanted())
    except MuskoxError as error:
        # A whole sentence, which a command to type may follow.
        assert re.search(r"[.?](\s|$)", str(error))  # noqa: PT017
