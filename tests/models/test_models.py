import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import muskox
from muskox import MuskoxError
from muskox.models import factory
from muskox.models.classifier import Classifier
from tests.support.common import blobs, weights
from tests.support.models import build


@pytest.mark.parametrize(
    ("name", "shape", "options", "features", "parameters"),
    [
        ("cnn", (1, 28, 28), {}, 80, 260 + 5020 + 38520 + 9680 + 810),
        ("resnet9", (3, 48, 48), {}, 256, 1_351_882),
        ("resnet9", (1, 17, 40), {"head": "cosine"}, 256, None),
        ("resnet18", (3, 32, 32), {"small_stem": True}, 512, 11_173_962),
        ("resnet34", (3, 32, 32), {}, 512, 21_289_802),
        ("alexnet", (1, 28, 28), {}, 4096, 20_329_162),
        ("test_vit", (1, 32, 32), {}, 64, None),
    ],
)
def test_models_expose_features_and_a_head(name, shape, options, features, parameters):
    model, x = build(name, shape, **options), torch.rand(3, *shape)
    assert model.features(x).shape == (3, features)
    torch.testing.assert_close(model.head(model.features(x)), model(x))
    assert parameters in (None, sum(p.numel() for p in model.parameters()))


@pytest.mark.parametrize(("head", "is_stable"), [("linear", False), ("unit", True)])
def test_a_resnet_survives_fatccs_logit_weight_only_on_unit_features(head, is_stable):
    torch.manual_seed(0)
    model, losses = build("resnet18", (3, 32, 32), head=head, small_stem=False).train(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(5):
        x, y = torch.rand(16, 3, 32, 32), torch.randint(model.classes, (16,))
        losses.append(loss := torch.nn.functional.cross_entropy(5.9 * model(x), y))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert (max(losses) < 1.5 * losses[0]) == is_stable


def test_resnet9_refuses_images_that_it_would_pool_away():
    with pytest.raises(MuskoxError, match="image_size of at least 16"):
        build("resnet9", (3, 15, 48))


def test_normalising_happens_inside():
    model = Classifier(nn.Flatten(), (1, 1, 2), ["a", "b"], [0.5], [0.25])
    assert model(torch.tensor([[[[0.0, 1.0]]]])).tolist() == [[-2, 2]]


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnett50", "Did you mean 'resnet50'"), ("hf-hub:a/resnet18", "neither")],
)
def test_an_unknown_model_is_refused(name, message):
    with pytest.raises(MuskoxError, match=message):
        factory.canonical_name(name)


@pytest.fixture
def no_hub(monkeypatch):
    def refuse(*_):
        raise OSError("no connection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)


def test_weights_that_cannot_be_had_give_a_clear_error_and_no_folder(train, no_hub, tmp_path):
    with pytest.raises(MuskoxError, match=r"weights for resnet34.*model\.pretrained=false"):
        train({"model.name": "ResNet-34"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_large_colour_images_get_a_resnet_from_scratch_if_asked(train, no_hub, capsys):
    changes = {"rounds": 1, "clients": 1, "model.pretrained": False}
    train(changes, data=blobs(12, side=50, channels=3), progress=True)
    notes = capsys.readouterr().err
    assert "Picked: model resnet18; image size 64x64; split Dirichlet 0.5" in notes


def test_pretrained_weights_are_used_and_not_needed_again(train, monkeypatch, tmp_path):
    published = timm.create_model("test_resnet").state_dict()
    save_file(published, tmp_path / "model.safetensors")
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, **__: str(tmp_path / "model.safetensors")
    )
    changes = {
        "model.name": "test_resnet",
        "model.adviser": "none",
        "training.lr": 1e-9,
        "rounds": 1,
        "precision": "float32",
    }
    run = train(changes, data=blobs(24, channels=3))
    torch.testing.assert_close(weights(run)["network.conv1.0.weight"], published["conv1.0.weight"])
    monkeypatch.delattr("huggingface_hub.hf_hub_download")
    train(changes | {"rounds": 2}, data=blobs(24, channels=3), out=run.path)
    assert muskox.load_model(run)(torch.rand(1, 3, 16, 16)).shape == (1, 3)


@pytest.mark.parametrize(("zero_init", "scale"), [(True, 0), (False, 1)])
def test_a_new_resnets_blocks_start_as_the_identity_unless_told_otherwise(zero_init, scale):
    network = build("resnet10t", (3, 32, 32), zero_init=zero_init).network
    assert network.layer1[0].bn2.weight.unique().tolist() == [scale]
