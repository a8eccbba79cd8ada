"""Plug-ins, named as a user names them."""

import importlib
import json
import os
import sys
import tomllib
from functools import partial
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import muskox
from muskox import MuskoxError, MuskoxWarning, plugin_loader
from muskox.config import keys, recipes
from muskox.config.options import Signature
from muskox.store.run_folder import RunFolder
from muskox.sweep.spec import plans, study_file
from tests.support.common import TINY, blobs, flags, metrics, same, snapshot, weights
from tests.support.faces_support import command

pytestmark = pytest.mark.filterwarnings("ignore:The attacks that ran", "ignore:.*collapsed")

HEAD = """
import torch
from pathlib import Path
from torch import nn
from torch.nn.functional import cross_entropy
from muskox.plugins import Attack, Objective, ServerRule
Path("imported").touch()
"""
SCALED = """
def scaled(model, x, y, perturb, context, weight=1.0):
    return weight * cross_entropy(model(perturb()), y), {}
"""
NET = """
class Net(nn.Sequential):
    def __init__(self, shape, classes, width: int = 4):
        size = shape[0] * shape[1] * shape[2]
        super().__init__(nn.Flatten(), nn.Linear(size, width), nn.Linear(width, classes))
"""
NUDGE = """
def nudge(model, x, y, budget, times=1.0):
    point = x.requires_grad_()
    return x + times * budget.eps * torch.autograd.grad(budget.loss(model(point)), point)[0].sign()
"""


def write(text, name="mine.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(HEAD + dedent(text))


def forget(*others):
    """As a new process would."""
    for name in ("mine", *others):
        sys.modules.pop(name, None)
    Path("imported").unlink(missing_ok=True)


@pytest.fixture
def call(capsys):
    np.savez("data.npz", **dict(zip(("x_train", "y_train"), blobs(), strict=True)))
    return partial(command, capsys)


@pytest.mark.parametrize(
    "name", ["mine:scaled", "mine.py:scaled", "./mine.py:scaled", " mine : scaled "]
)
def test_a_function_in_the_working_folder_is_an_objective(train, name):
    write(SCALED)
    run = train({"objective.name": name})
    assert same(weights(run), weights(train()))
    record = RunFolder(run.path).record()
    assert (record.method, record.settings.objective.name) == ("scaled", "mine:scaled")


def test_a_file_as_windows_saves_it_is_the_same_plugin(train):
    write(SCALED)
    run = train({"objective.name": "mine:scaled"})
    Path("mine.py").write_bytes((HEAD + SCALED).replace("\n", "\r\n").encode("utf-8-sig"))
    assert train({"objective.name": "mine:scaled"}, out=run.path).clean == run.clean


def test_options_are_settings_on_the_command_line_and_in_the_run_folder(call, train):
    write(SCALED, "lab/mine.py")
    own = {"objective.name": "lab/mine.py:scaled", "objective.options.weight": "1/4"}
    call("train", "--data", "data.npz", "--out", "a", *flags(TINY | own))
    same_in_python = train(own | {"objective.options.weight": 0.25})
    assert same(weights("a"), weights(same_in_python))
    assert not same(weights("a"), weights(train()))
    config = tomllib.loads(Path("a/config.toml").read_text())
    assert config["objective"]["options"] == {"weight": "1/4"}
    with pytest.raises(MuskoxError, match=r"options\.weight is 0\.25 there and 2 here"):
        train(own | {"objective.options.weight": 2}, out=same_in_python.path)


VALUES = st.recursive(
    st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | st.text(max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from(["a", "T", "name", "options"]), VALUES))
def test_any_options_read_back_from_toml_as_they_were(options):
    settings = recipes.load(None, {"server": {"options": options}, "model.options.b": 1})
    Path("again.toml").write_text(recipes.to_toml(settings), "utf-8")
    assert recipes.load("again.toml") == settings
    assert settings.server.options == options


@pytest.mark.parametrize(
    ("text", "value"),
    [("2", 2), ("1e-3", 0.001), ("True", True), ("[1, 2]", [1, 2]), ("'7'", "7"), ("a b", "a b")],
)
def test_set_gives_an_option_the_type_that_toml_would(text, value):
    (found,) = recipes.parse_assignments([f"objective.options.T={text}"]).items()
    assert found == ("objective.options.T", value)
    assert type(found[1]) is type(value)


def test_a_built_in_takes_its_options_in_the_same_way_and_lends_them_to_nobody(train):
    short, long = (
        weights(train({"objective.name": "fatcc", key: 2}))
        for key in ("objective.alpha", "objective.options.alpha")
    )
    assert same(short, long)
    write(SCALED.replace("weight", "alpha"))
    assert same(weights(train({"objective.name": "mine:scaled"})), weights(train()))


def test_an_objective_sees_its_client_and_round_and_keeps_what_it_likes(train):
    write("""
        def counting(model, x, y, perturb, context):
            context.kept["steps"] = context.kept.get("steps", 0) + torch.ones(())
            context.kept["due"] = torch.tensor([context.round * context.steps, context.client])
            return cross_entropy(model(x), y), {}
    """)
    kept = RunFolder(train({"objective.name": "mine:counting"}).path).checkpoint().clients
    assert sorted(kept) == [0, 1, 2]
    for client, own in kept.items():
        assert own["objective/due"].tolist() == [own["objective/steps"], client]


def test_the_global_model_is_the_one_that_the_round_began_at(train):
    gaps = []

    def taught(model, x, y, perturb, context):
        teacher = context.global_model(x)
        assert not teacher.requires_grad
        gaps.append(float((model(x).detach() - teacher).abs().max()) > 1e-6)
        return torch.nn.functional.cross_entropy(model(x), y), {}

    changes = {"clients": 1, "objective.prior": False, "training.batch_size": 32}
    train(changes, objective=taught)
    assert gaps == [False, True, True] * 2


@pytest.mark.parametrize("attack", ["fgsm", "pgd"])
def test_an_objective_asks_for_another_eps_for_the_batch_or_for_each_image(train, attack):
    def asking(model, x, y, perturb, context):
        each = torch.linspace(0.01, 0.2, len(x))
        moved = (perturb(eps=each) - x).abs().flatten(1).amax(1)
        stats = {"one": (perturb(eps=0.2) - x).abs().max(), "miss": (moved - each).abs().max()}
        return torch.nn.functional.cross_entropy(model(x), y), stats

    line = metrics(train({"attack.name": attack}, objective=asking))[0]
    assert (line["one"], line["miss"]) == pytest.approx((0.2, 0), abs=1e-6)


def test_a_rule_on_sums_keeps_its_own_state_across_a_resume(train):
    write("""
        class Halting(ServerRule):
            def encode(self, update, settings):
                return 1.0, {"clients": torch.ones(())}

            def decode(self, mean, sums, server):
                server.kept["seen"] = server.kept.get("seen", 0) + sums["clients"]
                return mean if server.kept["seen"] <= 6 else server.weights
    """)
    changes = {"server.aggregator": "mine:Halting", "training.lr_schedule": "constant"}
    run = train(changes)
    before = {name: value.clone() for name, value in weights(run).items()}
    assert same(weights(train(changes | {"rounds": 3}, out=run.path)), before)
    assert RunFolder(run.path).record().method == "FedPGD + Halting"
    assert not same(before, weights(train({"training.lr_schedule": "constant"})))


def test_one_attack_serves_for_training_and_scoring_and_is_held_to_the_ball(train):
    write(NUDGE.replace("return x +", "return (x +").replace(".sign()\n", ".sign()).clamp(0, 1)\n"))
    eager = {"backend": "eager", "rounds": 4, "attack.eps": 0.2}
    own = train(eager | {"attack.name": "mine:nudge", "evaluation.attacks": "mine:nudge, fgsm"})
    assert same(weights(own), weights(train(eager | {"attack.name": "fgsm"})))
    mine, fgsm = own.summary["evaluation"]["attacks"]
    assert (mine["name"], mine["kind"], mine["accuracy"]) == ("nudge", "plug-in", fgsm["accuracy"])

    x, y = blobs()

    def model(images):
        return images.mean((1, 3))[:, [2, 7, 13]]  # the row that is bright in each class

    def robust(times):
        options = {"attacks": ["mine:nudge"], "options": {"times": times}, "cache": "cache"}
        return muskox.evaluate(model, x, y, eps=0.3, **options)

    assert robust(0).robust == robust(0).clean > robust(1).robust == robust(100).robust


def test_a_model_is_built_with_its_options_and_loads_where_it_is_named(train, call):
    write(NET)
    run = train({"model.name": "mine:Net", "model.options.width": 5}, data="data.npz")
    assert weights(run)["network.1.weight"].shape == (5, 256)
    assert muskox.load_model(run, model="mine:Net").features(torch.rand(2, 1, 16, 16)).shape[1] == 5
    said = call("evaluate", run.path, "--samples", 4, "--json", "--plugin", "mine:Net").out
    assert json.loads(said)["clean"] == run.clean
    started = train({"model.name": "mine:Net", "model.start": run.path, "training.lr": 1e-30})
    torch.testing.assert_close(weights(started), weights(run))
    write(NET + "# edited")
    forget()
    with pytest.warns(MuskoxWarning, match="not the one that .* was trained with"):
        muskox.load_model(run, model="mine:Net")


def test_a_run_folder_imports_nothing(train, call):
    write(NET + SCALED + NUDGE)
    net = train({"model.name": "mine:Net"}, data="data.npz").path
    loss = train({"objective.name": "mine:scaled"}, data="data.npz").path
    scored = train({"evaluation.attacks": "mine:nudge"}, data="data.npz").path
    forget()
    common = ["--data", "data.npz", *flags(TINY)]
    for arguments in (
        ["evaluate", net],
        ["evaluate", scored],
        ["export", net],
        ["predict", net, "data.npz"],
        ["train", *common, "--set", f"model.start={net}"],
        ["train", *common, *flags({"evaluation.surrogate": net, "evaluation.suite": "quick"})],
    ):
        assert "--plugin mine:" in call(*arguments, status=2).err
    assert "--set objective.name=mine:scaled" in call("train", loss / "config.toml", status=2).err
    with pytest.raises(MuskoxError, match=r"load_model\(run, model='mine:Net'\)"):
        muskox.load_model(net)
    call("report", net, loss, scored)
    call("evaluate", loss, "--samples", 4)
    call("evaluate", scored, "--samples", 4, "--suite", "quick")
    assert not Path("imported").exists()


def test_an_installed_entry_point_needs_no_other_naming(train, monkeypatch, tmp_path):
    write(NET + SCALED, "site/installed_lab.py")
    Path("site/lab-1.dist-info").mkdir()
    Path("site/lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    entries = "[muskox.plugins]\nlab-loss = installed_lab:scaled\nlab-net = installed_lab:Net\n"
    Path("site/lab-1.dist-info/entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path / "site")
    run = train({"objective.name": "lab-loss", "model.name": "lab-net"})
    assert muskox.load_model(run).class_names == ["0", "1", "2"]
    with pytest.raises(MuskoxError, match="Did you mean 'lab-loss'"):
        train({"objective.name": "lab-los"})


@pytest.mark.parametrize("edited", ["mine.py", "helpers.py"])
def test_an_edit_makes_another_run_once_python_has_restarted(train, edited):
    texts = {"helpers.py": "SCALE = 1", "mine.py": "from helpers import SCALE\nOWN = 1" + SCALED}
    texts["mine.py"] = texts["mine.py"].replace("return weight", "return SCALE * OWN")
    for name, text in texts.items():
        write(text, name)
    changes = {"objective.name": "mine:scaled", "training.clip": 0}
    first = train(changes, out=None)
    assert train(changes, out=None).path == first.path
    write(texts[edited].replace(" = 1", " = 3.0"), edited)
    with pytest.raises(MuskoxError, match=r"changed since Python imported it\. Restart"):
        train(changes, out=None)
    forget("helpers")
    second, before = train(changes, out=None), snapshot(first)
    assert not same(weights(first), weights(second))
    with pytest.raises(MuskoxError, match="the source of mine:scaled has changed"):
        train(changes, out=first.path)
    assert snapshot(first) == before


def objective(body):
    return (
        f"class It(Objective):\n    def loss(s, m, x, y, p, c): return m(x).sum(), {{}}\n    {body}"
    )


MINE = {"objective.name": "mine:It"}


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        ("", {"objective.name": "other:loss"}, r"Cannot find other\.py.*working folder"),
        ("", {"objective.name": "my-file.py:loss"}, "no dash or space"),
        ("", {"objective.name": "moon"}, "To bring your own"),
        ("", {"objective.name": "__main__:loss"}, "file of its own"),
        (SCALED, {"objective.name": "mine:scale"}, "Did you mean 'scaled'"),
        ("def (", MINE, r"SyntaxError.*mine\.py, line 8"),
        ("oops", MINE, r"NameError.*at mine\.py line 8"),
        ("raise SystemExit(2)", MINE, "if __name__"),
        ("def It(model, x): pass", MINE, r"function of \(model, x, y, perturb, context\)"),
        ("class It(ServerRule): pass", MINE, "subclass of muskox.plugins.Objective"),
        ("class It(Objective): pass", MINE, "has no method `loss`"),
        ("def It(m, x, y, p, c, k): pass", MINE, r"needs a value for objective\.options\.k"),
        ("def It(m, x, y, p, c, k=1): pass", MINE | {"objective.options.K": 1}, "mean 'k'"),
        (
            "def It(m, x, y, p, c, k: int): pass",
            MINE | {"objective.options.k": 0.5},
            "whole number",
        ),
        ("", {"objective.options.k": float("nan")}, "finite number"),
        ("", {"objective.options.k": 1}, "no option of fedpgd"),
        ("", {"objective.weight": 1}, r"objective\.options\.weight"),
        ("", {"model.options.k": 1}, "only a plug-in has any"),
        ("", {"attack.options.k": 1}, r"set attack\.name too"),
        ("", {"evaluation.options.k": 1}, "No attack in"),
        (objective("requires = {'training.clip': 0}"), MINE, r"needs training\.clip=0"),
        (objective("def local(s, m): return ['fc3.bias']"), MINE, "network.fc3.bias"),
        (objective("def send(s, m, t, c): return {'a': 1}"), MINE, "`send` returns must be"),
        (objective("def send(s, m, t, c): return {'a': torch.ones(c.client)}"), MINE, "one shape"),
        ("def It(updates, server): return {}", {"server.aggregator": "mine:It"}, "every tensor"),
        (
            "def It(u, s): return {k: v / 0 for k, v in s.weights.items()}",
            {"server.aggregator": "mine:It"},
            "mine:It gave weights that are not finite",
        ),
        ("def It(m, x, y, b): return x[0]", {"attack.name": "mine:It"}, "tensor of shape"),
        ("def It(): return 3", {"model.name": "mine:It"}, "subclass of nn.Module"),
        ("def It(): return 1 / 0", {"model.name": "mine:It"}, r"ZeroDivisionError.*line 8"),
    ],
)
def test_a_mistake_is_named(train, text, changes, message):
    write(text)
    with pytest.raises(MuskoxError, match=message):
        train(changes)


def test_a_file_named_like_a_library_hides_nothing(train):
    write(SCALED, "random.py")
    with pytest.raises(MuskoxError, match="already has a module named random"):
        train({"objective.name": "random:scaled"})
    assert not Path("imported").exists()


def test_custom_is_not_offered():
    with pytest.raises(MuskoxError) as refusal:
        recipes.load(None, {"objective.name": "zzz"})
    assert "fatcc" in str(refusal.value)
    assert "custom" not in str(refusal.value)
    assert keys.build({"objective.name": "uninstalled"}).objective.name == "uninstalled"


@pytest.mark.parametrize("edited", ["far", "far_helper"])
def test_an_edit_outside_the_working_folder_makes_another_run(train, monkeypatch, edited):
    loss = "cross_entropy(model(x), y) * (1.0 + far_helper.WEIGHT), {}"
    write(f"import far_helper\ndef loss(model, x, y, *_):\n    return {loss}", "lib/far.py")
    write("WEIGHT = 1.0", "lib/far_helper.py")
    monkeypatch.syspath_prepend("lib")
    for module in ("far", "far_helper"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    first = train({"objective.name": "far:loss"}, out=None)
    path = Path(f"lib/{edited}.py")
    path.write_text(path.read_text().replace("1.0", "9.25"))
    forget("far", "far_helper")
    second = train({"objective.name": "far:loss"}, out=None)
    assert first.path != second.path
    assert not same(weights(first), weights(second))


HOOKS = """
class Anchored(Objective):
    def start(self, model, classes, features):
        return {"anchor": torch.randn(classes)}
    def merge(self, shared, sums):
        return {"anchor": shared["anchor"] + torch.randn(())}
    def loss(self, model, x, y, perturb, context):
        return cross_entropy(model(x) + context.shared["anchor"], y), {}
class Decoding(ServerRule):
    def encode(self, update, settings):
        return 1 + float(torch.rand(())), {}
    def decode(self, mean, sums, server):
        return {k: v + torch.randn_like(v) / 100 for k, v in mean.items()}
class Combining(ServerRule):
    one_pass = True
    def combine(self, updates, server):
        for update in updates:
            for name, value in server.weights.items():
                value.lerp_(update.weights[name], float(torch.rand(())))
        return server.weights
"""


@pytest.mark.parametrize("rule", ["mine:Decoding", "mine:Combining"])
def test_every_hook_may_draw_random_numbers(train, rule):
    write(HOOKS)
    settings = {"objective.name": "mine:Anchored", "server.aggregator": rule, "workers": 2}
    assert same(weights(train(settings)), weights(train(settings)))


def test_a_rule_that_works_in_place_still_gets_momentum(train):
    write(HOOKS)
    runs = [train({"server.aggregator": "mine:Combining", "server.momentum": m}) for m in (0, 0.9)]
    assert not same(*map(weights, runs))


def test_a_sweep_imports_nothing_that_a_run_folder_names(train):
    write(SCALED)
    run = train({"objective.name": "mine:scaled"})
    forget()
    with pytest.raises(MuskoxError, match="because a run folder says so"):
        study_file.load(str(run.path / "config.toml"))
    assert not Path("imported").exists()
    with plugin_loader.permit(["mine:scaled"]):
        assert recipes.load(run.path / "config.toml").objective.name == "mine:scaled"


def test_the_small_form_of_a_sweep_drops_the_models_options():
    write(NET)
    Path("s.toml").write_text('model.name = "mine:Net"\nmodel.options.width = 8')
    assert plans.plan(study_file.load("s.toml"), plans.SweepRequest(small=True)).name == "s-small"


def test_a_fraction_is_a_number_where_the_default_is_none():
    signature = Signature(lambda eps=None, path=None: None)
    given = signature.bound({"eps": "8/255", "path": "a/b"}, "objective", "mine")
    assert given == {"eps": 8 / 255, "path": "a/b"}


def test_a_module_that_was_edited_after_the_user_imported_it_is_refused_until_reloaded(
    train, monkeypatch
):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    write(SCALED)
    monkeypatch.syspath_prepend(Path.cwd())
    module = importlib.import_module("mine")
    os.utime(module.__cached__, (0, 0))
    write(SCALED + "# edited")
    with pytest.raises(MuskoxError, match="changed since Python imported it"):
        train({"objective.name": "mine:scaled"})
    importlib.reload(module)
    assert train({"objective.name": "mine:scaled"}).summary["rounds"] == 2


def test_a_second_plugin_does_not_train_on_an_old_copy_of_a_shared_helper(train):
    write("SCALE = 1", "helpers.py")
    for name in ("mine.py", "other.py"):
        write("from helpers import SCALE" + SCALED, name)
    train({"objective.name": "mine:scaled"})
    write("SCALE = 0.125", "helpers.py")
    with pytest.raises(MuskoxError, match="source of helpers has changed"):
        train({"objective.name": "other:scaled"})
