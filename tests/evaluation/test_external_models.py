"""Other people's models, in `train`, in `evaluate` and on the command line."""

import json
from collections import namedtuple
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import muskox
from muskox import MuskoxError, MuskoxWarning
from muskox.evaluation.external import onnx_classifier
from tests.support.common import TINY, blobs, flags, write_folder
from tests.support.faces_support import command

pytestmark = [
    pytest.mark.filterwarnings("ignore::muskox.MuskoxWarning"),
    pytest.mark.usefixtures("short_autoattack"),
]
Both = namedtuple("Both", ["logits", "aux_logits"])
X, Y = (torch.from_numpy(each) for each in blobs(40, 2))
CHEAP = flags({"evaluation.attacks": "pgd"})
SOURCE = """
import torch
from torch import nn

class Bands(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.gain * torch.stack([each.mean((1, 2, 3)) for each in x.split([5, 5, 6], 2)], 1)

model = Bands()

def make(num_classes):
    return Bands()

def logits(images):
    return model(images)
"""


@pytest.fixture
def call(capsys):
    return partial(command, capsys)


class Ending(nn.Module):
    """It tells the two classes of `blobs` apart."""

    def __init__(self, ending, outputs=2):
        super().__init__()
        self.ending, self.layer = ending, nn.Linear(256, outputs)
        with torch.no_grad():
            lower = (torch.arange(256) >= 128) * 2.0 - 1
            self.layer.weight.copy_(torch.stack([-lower, lower])[-outputs:] / 9)
            self.layer.bias.zero_()

    def forward(self, x):
        return self.ending(self.layer(x.flatten(1)))


ENDINGS = {
    "an object": (lambda z: SimpleNamespace(logits=z, hidden=None), 2),
    "a dict": (lambda z: {"loss": None, "logits": z}, 2),
    "a named pair": (lambda z: Both(z, -z), 2),
    "a pair": (lambda z: (z, -z), 2),
    "one logit": (lambda z: z, 1),
    "one squeezed logit": (lambda z: z.squeeze(), 1),
    "one sigmoid": (torch.sigmoid, 1),
    "one saturated sigmoid": (lambda z: (50 * z).sigmoid_()[:, 0], 1),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_logits_are_found_in_whatever_a_model_gives(train, name):
    plain = muskox.evaluate(Ending(lambda z: z), X, Y, eps=0.29, attacks=["pgd"])
    score = muskox.evaluate(Ending(*ENDINGS[name]), X, Y, eps=0.29, attacks=["pgd"])
    assert (score.clean, score.robust) == (1, plain.robust)
    assert 0 < plain.robust < 1
    if "saturated" not in name:
        run = train({"training.lr": 1e-3}, data=(X, Y), model=Ending(*ENDINGS[name]))
        assert run.clean == 1
        assert muskox.load_model(run, model=Ending(*ENDINGS[name]))(X[:1] / 255).shape == (1, 2)


def test_a_sigmoid_inside_torchscript_is_recognised_and_such_a_module_is_not_trained(train):
    traced = torch.jit.trace(Ending(torch.sigmoid, 1), X[:2] / 255)
    assert muskox.evaluate(traced, X, Y, eps=0.01, attacks=["fgsm"]).robust == 1
    with pytest.raises(MuskoxError, match="TorchScript"):
        train(data=(X, Y), model=traced)


def test_a_loader_is_scored_like_its_arrays():
    model, dataset = Ending(lambda z: z), TensorDataset(X / 255, Y)
    plain = muskox.evaluate(model, X, Y, eps=0.29, attacks=["pgd"])
    for data in (dataset, DataLoader(dataset, 16, shuffle=True, drop_last=True)):
        assert muskox.evaluate(model, data, eps=0.29, attacks=["pgd"]) == plain


def test_a_model_in_mixed_precisions_runs_or_names_the_cause(train):
    class Casts(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).to(self[1].weight.dtype))

    layers = Ending(lambda z: z), nn.Linear(2, 2).bfloat16()
    assert muskox.evaluate(Casts(*layers), X, Y, eps=0.01, attacks=["fgsm"]).images == 40
    with pytest.raises(MuskoxError, match=r"different precisions.*\.float\(\)"):
        muskox.evaluate(nn.Sequential(*layers), X, Y, eps=0.01)
    assert train(data=(X, Y), model=nn.Sequential(*layers)).summary["rounds"] == 2


def test_every_pixel_reaches_a_vits_output(train):
    settings = {
        "model.name": "vit_tiny_patch16_224",
        "model.pretrained": False,
        "rounds": 1,
        "attack.steps": 1,
    }
    x = torch.rand(1, 1, 28, 28, requires_grad=True)
    for patch, share in (("auto", 1), (1, 256 / 784)):
        model = muskox.load_model(train(settings | {"model.patch": patch}, data=blobs(15, side=28)))
        (gradient,) = torch.autograd.grad(model(x)[0, 0], x)
        assert (gradient != 0).float().mean() == pytest.approx(share)
    own = nn.Sequential(nn.Conv2d(1, 3, 16, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    with pytest.warns(MuskoxWarning, match="model.patch=16"):
        train(data=blobs(30, side=28), model=own)


@pytest.mark.parametrize("name", ["nets:model", "nets:Bands", "nets.py:make", "nets:logits"])
def test_a_plug_in_is_scored_at_each_eps_with_a_report(call, name):
    Path("nets.py").write_text(SOURCE)
    said = call("evaluate", name, "--data", write_folder("d"), "--eps", "0.1,0.4", "--json", *CHEAP)
    found = json.loads(said.out)
    assert [(each["eps"], each["clean"], each["robust"]) for each in found] == [
        (0.1, 1, 1),
        (0.4, 1, 0),
    ]
    assert "cannot check that these were not among them" in said.err
    assert "taken to be ant, bee, cat" in said.err
    (page,) = Path("runs").glob("*/report.html")
    assert "trained elsewhere" in page.read_text()
    assert muskox.open_run(page.parent).robust == 1


def test_the_same_model_and_images_keep_the_folder_that_release_e458da4_gave_them(call):
    Path("mine.py").write_text(SOURCE)
    call("evaluate", "mine:model", "--data", write_folder("d"), "--suite", "none")
    assert [path.name for path in Path("runs").iterdir()] == ["mine-model-2059b9"]


def test_outputs_are_matched_to_classes_and_mistakes_are_named(call, train):
    Path("nets.py").write_text(SOURCE)
    write_folder("d")
    blind = "blind = lambda x: x.detach()[:, 0, 0, :3]"
    Path("fresh.py").write_text(f"import torch\nmake = lambda: torch.nn.Linear(16, 3)\n{blind}")
    save_file({"gain": torch.tensor(-1.0)}, "negated.safetensors")
    usual = ["evaluate", "nets:Bands", "--data", "d", "--suite", "none"]
    assert "33.3%" in call(*usual, "--set", "data.classes=bee,ant,cat").out
    negated = ["--weights", "negated.safetensors", "--set", "data.classes=ant,bee,cat"]
    assert "accuracy   0.0%" in call(*usual, *negated, "--out", "o").out
    run = train(data="d").path
    call("report", "runs", "o", run)
    for arguments, message in [
        ([*usual, "--out", "o"], "another model"),
        ([*usual, "--out", run], "holds a run"),
        ([*usual[:3], write_folder("two", ["x", "y"])], "3 outputs, and the data has 2 classes"),
        (usual[:2], "--data"),
        (["evaluate", "fresh:make", "--data", "d"], "random weights"),
        (["evaluate", "fresh:blind", "--data", "d"], "--suite standard"),
        ([*usual, "--crop", "0.01"], "from 0.25 to 1"),
        ([*usual, "--set", "rounds=3"], "belongs to training"),
        ([*usual, "--eps", "0,03"], "Write each size whole"),
        ([*usual, "--weights", "nets.py"], "unpickles nothing"),
        (["evaluate", "resnet18", "--data", "d"], "--weights"),
        (["evaluate", "model.pt", "--data", "d"], "holds weights alone"),
        (["evaluate", "o"], "holds the scores of nets:Bands"),
        (["evaluate", "nowhere"], "not a run folder"),
        (["train", "--data", "d", "--out", "o", *flags(TINY)], "holds the scores of"),
    ]:
        assert message in call(*arguments, status=2).err


def test_a_timm_model_is_scored_with_its_own_normalisation(call):
    torch.manual_seed(0)
    network, (x, y) = (
        timm.create_model("test_resnet", num_classes=3).eval(),
        blobs(24, side=32, channels=3),
    )
    save_file({f"module.{k}": v for k, v in network.state_dict().items()}, "w.safetensors")
    write_folder("d", side=32, channels=3)
    arguments = [
        "test_resnet",
        "--weights",
        "w.safetensors",
        "--data",
        "d",
        "--suite",
        "none",
        "--json",
    ]
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    direct = muskox.evaluate(lambda z: network((z - mean) / std), x, y, eps=0)
    found = json.loads(call("evaluate", *arguments).out)
    assert found["clean_figures"]["auc"] == pytest.approx(direct.clean_figures["auc"])


def test_an_export_scores_as_its_run_does(call, train):
    run = train({"rounds": 4, "data.split": "iid"}, data=write_folder("d", each=20)).path
    call("export", run, "--out", "m.onnx")
    write_folder("new", ["ant", "Bee"], seed=3)
    arguments = ["--data", "new", "--eps", "0.02,0.2", "--json", *CHEAP]
    ours, theirs = (
        json.loads(call("evaluate", model, *arguments).out) for model in (run, "m.onnx")
    )
    assert [each["by_class"] for each in ours] == [each["by_class"] for each in theirs]
    assert ["overlap-unknown" in str(each[0]["warnings"]) for each in (ours, theirs)] == [
        False,
        True,
    ]


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2)).reshape(1, 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "dynamo"),
    [("test_resnet", True), ("test_vit", True), ("test_vit", False), ("fixed", False)],
)
def test_anyones_onnx_file_gets_the_gradients_of_its_network(name, dynamo):
    torch.manual_seed(0)
    x = torch.rand(3, 3, 32, 32, requires_grad=True)
    options = {"img_size": 32, "depth": 1} if "vit" in name else {}
    network = timm.create_model(
        name.replace("fixed", "test_resnet"), num_classes=3, **options
    ).eval()
    exported, example = (
        (ChannelsLast(network), x[:1].permute(0, 2, 3, 1)) if name == "fixed" else (network, x[:1])
    )
    torch.onnx.export(exported.eval(), (example.detach(),), "m.onnx", dynamo=dynamo, verbose=False)
    found = onnx_classifier.read(Path("m.onnx"))
    assert (found.channels, found.size) == (3, (32, 32))
    ours, theirs = (
        torch.autograd.grad(m(x)[:, 0].sum(), x)[0] for m in (found.build(x.detach(), 3), network)
    )
    assert (ours - theirs).abs().max() < 1e-3 * theirs.abs().max()


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_file_that_gives_its_label_first_is_scored_by_its_scores():
    model = Ending(lambda z: (z.argmax(1), z)).eval()
    torch.onnx.export(model, (X[:1] / 255,), "m.onnx", dynamo=False)
    built = onnx_classifier.read(Path("m.onnx")).build(X / 255, 2)
    assert torch.allclose(built(X / 255), model(X / 255)[1], atol=1e-4)
