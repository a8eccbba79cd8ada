"""Pretrained backbones: by name or from a file, enlarged, shortened and partly frozen."""

import copy
import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import muskox
from muskox import MuskoxError, rng
from muskox.config import recipes
from muskox.data.pool import Survey
from muskox.methods import registry
from muskox.models import hub_models
from muskox.models.kernels import fixed, layers
from muskox.store.run_folder import RunFolder
from muskox.training.setup import auto
from tests.support import parity
from tests.support.common import TINY, blobs, metrics, same, weights
from tests.support.federation_sites import CLASSES, SETTINGS, simulated
from tests.support.models import build

COLOUR = blobs(24, side=32, channels=3)
STILL = {"training.lr": 1e-30, "rounds": 1, "clients": 1, "precision": "float32"}
OPEN = {key: "auto" for key in TINY if key.startswith(("model.", "attack.steps"))}
SMALL_HUB = {
    "vit": {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
        "image_size": 64,
    },
    "dinov2": {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "patch_size": 16,
    },
    "resnet": {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]},
    "convnext": {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]},
    "regnet": {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1], "groups_width": 4},
}
SMALL_HUB |= {"deit": SMALL_HUB["vit"], "convnextv2": SMALL_HUB["convnext"]}


@pytest.fixture(scope="module")
def resnet18_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet18") / "model.safetensors"
    with rng.fork(1):
        save_file(timm.create_model("resnet18").state_dict(), path)
    return path


@pytest.fixture
def imagenet(hub, resnet18_file):
    (folder := hub / "timm/resnet18.tv_in1k").mkdir(parents=True)
    (folder / "model.safetensors").hardlink_to(resnet18_file)
    return folder / "model.safetensors"


def test_a_flat_head_reads_each_place_of_the_last_map(train):
    settings = {
        "model.name": "resnet10t",
        "model.pretrained": False,
        "model.head": "flat",
        "model.stages": 2,
    }
    model = muskox.load_model(train(settings | {"rounds": 1}, data=blobs(30, side=32)))
    assert model.network.fc[0].in_features == 128 * 4 * 4
    assert model.features(torch.zeros(1, 1, 32, 32)).shape == (1, 256)


def test_a_pretrained_run_hears_what_it_costs_and_then_needs_no_hub(train, imagenet, capsys):
    run = train(OPEN | STILL, "colour-photos", data=COLOUR, progress=True)
    said = capsys.readouterr().err
    assert "Downloading the pretrained weights timm/resnet18.tv_in1k" in said
    assert "Each round sends 11.2 MB" in said
    assert "It should take about 1 minute" in said
    name = "layer3.1.conv2.weight"
    assert torch.equal(weights(run)[f"network.{name}"], load_file(imagenet)[name])
    assert not any("layer4" in name for name in weights(run))
    imagenet.unlink()
    assert muskox.load_model(run).features(torch.rand(2, 3, 32, 32)).shape == (2, 256)
    assert (
        train(OPEN | STILL | {"rounds": 2}, "colour-photos", data=COLOUR, out=run.path).summary[
            "rounds"
        ]
        == 2
    )


def test_enlarging_happens_inside_so_that_eps_stays_on_the_users_pixels():
    small, large = build("cnn", (1, 10, 12), enlarge=2), build("cnn", (1, 20, 24))
    x = torch.rand(3, 1, 10, 12)
    torch.testing.assert_close(
        small(x), large(functional.interpolate(x, (20, 24), mode="bilinear"))
    )
    assert small.input_shape == (1, 10, 12)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("PreActResNet-18", 11_172_170), ("WRN-28-10", 36_479_194), ("wrn_16_1", 175_066)],
)
def test_the_fields_networks_have_their_published_sizes(name, parameters):
    assert sum(p.numel() for p in build(name, (3, 32, 32)).parameters()) == parameters


@pytest.mark.parametrize("mode", ["training", "attacked"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("wrn-10-2", {}), ("resnet18", {"stages": 2}), ("resnet26", {"stages": 2})],
)
def test_a_tuned_network_equals_the_plain_one(monkeypatch, name, options, mode):
    # Without its kinks, no rounding can flip a choice.
    monkeypatch.setattr(torch.Tensor, "relu", lambda x: x.tanh())
    monkeypatch.setattr(torch.Tensor, "relu_", lambda x: x.tanh())
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.tanh())
    run = fixed.Pass.apply
    monkeypatch.setattr(
        fixed.Pass,
        "apply",
        lambda x, w, relu: run(x, w, False).tanh() if relu else run(x, w, False),
    )
    plain = build(name, (3, 19, 22), **options)
    with rng.fork(0):
        x = torch.rand(6, 3, 19, 22)
        for layer in (each for each in plain.modules() if isinstance(each, nn.BatchNorm2d)):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.data.uniform_(0.3, 0.8)
    fast = copy.deepcopy(plain)
    fast.tune()
    for model in (plain, fast):
        model.train(mode == "training").requires_grad_(mode == "training")
    calls, convolve = [], layers.convolve
    monkeypatch.setattr(layers, "convolve", lambda *a, **k: calls.append(1) or convolve(*a, **k))
    with fixed.FixedWeights().use() if mode == "attacked" else nullcontext():
        ours = parity.results(fast, x)
    assert len(calls) >= 3
    assert parity.error(ours, parity.results(plain.double(), x.double())) < 3e-4


FROZEN = {"model.name": "wrn-10-1", "model.freeze": "conv1, layer[12]", "precision": "float32"}


def test_frozen_parts_neither_change_nor_travel_nor_fill_the_checkpoint(train):
    changes = FROZEN | {"server.average": 0.5, "objective.proximal": 0.1, "evaluation.last": 2}
    changes |= {"training.lr_schedule": "constant", "evaluation.every": 1}
    first, run = weights(train(FROZEN | STILL)), train(changes)
    moved = {name for name, value in weights(run).items() if not torch.equal(value, first[name])}
    assert {name.split(".")[1] for name in moved} == {"layer3", "bn", "fc"}
    kept = RunFolder(run.path).checkpoint().weights
    assert kept.keys() == {name for name in first if name.split(".")[1] in {"layer3", "bn", "fc"}}
    line, each = metrics(run)[0], sum(value.nbytes for value in kept.values())
    beside = (3 + 2 * 384) * 4  # three statistics, and two histograms of the change's length
    assert (line["bytes_down"], line["bytes_up"]) == (3 * each, 3 * (each + beside))
    sent = sum(line["bytes_down"] + line["bytes_up"] for line in metrics(run))
    assert run.summary["bytes_per_round"] == sent / 2
    longer = changes | {"rounds": 3}
    assert same(weights(train(longer, out=run.path)), weights(train(longer)))


def test_a_frozen_body_resumes_without_its_start(train):
    start = train({"seed": 5})
    before = {name: value.clone() for name, value in weights(start).items()}
    changes = {"model.start": start.path, "model.freeze": "body"}
    run = train(changes)
    shutil.rmtree(start.path)
    after = weights(train(changes | {"rounds": 3}, out=run.path))
    moved = {name for name in after if not torch.equal(after[name], before[name])}
    assert moved == {"network.fc3.weight", "network.fc3.bias"}


def test_sites_get_frozen_weights_once(network):
    network.join(*CLASSES)
    network.serve(SETTINGS | FROZEN)
    assert sum(b"layer1" in order.tensors for order in network.sent) == len(CLASSES)
    assert not any(b"layer1" in reply.tensors for reply in network.replied if reply)
    expected = weights(simulated("sites", SETTINGS | FROZEN, "simulation"))
    assert all(same(weights(run), expected) for run in ("run", "at-east"))


def test_a_safetensors_file_is_a_start(train, imagenet):
    changes = OPEN | STILL | {"model.start": imagenet, "model.name": "resnet18", "model.stages": 1}
    run = train(changes, data=COLOUR)
    assert torch.equal(weights(run)["network.conv1.weight"], load_file(imagenet)["conv1.weight"])
    model = RunFolder(run.path).record().settings.model
    assert (model.mean, model.small_stem) == ([0.485, 0.456, 0.406], False)

    own = weights(trained := train())
    save_file(
        {k.replace("network.", "module."): v.clone() for k, v in own.items()}, "bare.safetensors"
    )
    for start in ("bare.safetensors", trained.path / "model.safetensors"):
        assert same(weights(train(STILL | {"model.start": start, "model.name": "cnn"})), own)


@pytest.mark.parametrize("kind", SMALL_HUB)
def test_a_model_from_the_hub_trains_and_loads_without_it(train, hub, kind):
    config = transformers.AutoConfig.for_model(kind, **SMALL_HUB[kind])
    name = type(config).__name__.replace("Config", "ForImageClassification")
    published = getattr(transformers, name)(config).eval()
    published.save_pretrained(hub / "lab/net")
    changes = STILL | {"model.name": "lab/net", "model.enlarge": 2, "model.freeze": "body"}
    run = train(changes | {"model.mean": 0, "model.std": 1, "model.adviser": "none"}, data=COLOUR)
    shutil.rmtree(hub)
    x = torch.rand(2, 3, 32, 32)
    theirs = published.base_model(functional.interpolate(x, 64, mode="bilinear"))
    expected = (
        theirs.last_hidden_state[:, 0] if "hidden_size" in SMALL_HUB[kind] else theirs.pooler_output
    )
    torch.testing.assert_close(muskox.load_model(run).features(x), expected.flatten(1))


def test_a_stored_architecture_cannot_name_code():
    asking = {"attn_implementation": "someone/kernel", "auto_map": {"AutoModel": "a.B"}}
    asking |= {"_attn_implementation": "someone/kernel", "model_type": "vit"} | SMALL_HUB["vit"]
    config = hub_models.build(json.dumps(asking), (3, 32, 32), 3, None).backbone.config
    assert "someone" not in str(vars(config))
    assert not hasattr(config, "auto_map")
    with pytest.raises(MuskoxError, match="of the kind 'timm_wrapper'"):
        hub_models.build('{"model_type": "timm_wrapper"}', (3, 32, 32), 3, None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.freeze": "conv"}, "Did you mean 'conv"),
        ({"model.freeze": "*"}, "no parameter to train"),
        ({"model.name": "wrn-27-10"}, "no wide ResNet"),
        ({"model.name": "test_vit", "model.pretrained": False, "model.stages": 2}, "for ResNets"),
        ({"model.name": "lab/absent"}, "Cannot get pretrained weights for lab/absent"),
        ({"model.start": "net.pt", "model.name": "cnn"}, "runs no code from a file"),
        ({"model.start": "net.safetensors"}, r"Set model\.name"),
        ({"model.start": "net.safetensors", "model.name": "cnn"}, "do not fit"),
        ({"model.start": "net.safetensors", "model.name": "test_resnet"}, r"net\.safetensors"),
    ],
)
def test_a_mistake_is_named(train, hub, changes, message):
    torch.save(nn.Identity(), "net.pt")
    save_file({"a": torch.ones(1)}, Path("net.safetensors"))
    with pytest.raises(MuskoxError, match=message):
        train(changes)


def test_a_linked_file_is_a_start_with_its_last_layer(train):
    network = timm.create_model("test_resnet", num_classes=3)
    save_file(network.state_dict(), "blob")
    Path("model.safetensors").symlink_to("blob")
    start = {"model.name": "test_resnet", "model.start": "model.safetensors"}
    found = weights(train(OPEN | STILL | start, data=COLOUR))
    assert torch.allclose(found["network.fc.weight"], network.fc.weight)


def test_a_finished_model_stands_in_for_its_frozen_weights(train):
    run = train({"model.freeze": "body"})
    before = weights(run)
    (run.path / "frozen.safetensors").unlink()
    assert same(weights(train({"model.freeze": "body"}, out=run.path)), before)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ({}, (0.1, 1)),
        ({"training.optimizer": "sgd"}, (0, 1)),
        ({"hostile.kind": "labels"}, (0.1, "all")),
    ],
)
def test_colour_photos_decay_is_for_adamw_and_hostile_clients_do_not_take_turns(
    imagenet, typed, expected
):
    recipe, survey = recipes.read("colour-photos", typed), Survey(3, (32, 32), uniform=True)
    found = auto.from_survey(recipe, registry.build_methods(recipe.settings), survey, None)
    assert (found.training.weight_decay, found.schedule.sampled) == expected
