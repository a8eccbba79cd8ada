"""`model.start` on robust backbones, in stand-ins that are laid out as their makers' files are."""

import hashlib
import os
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

import muskox
from muskox import MuskoxError, rng
from muskox.models import hub_models, weight_files
from muskox.store.run_folder import RunFolder
from tests.support.common import blobs, weights
from tests.support.hub import ADVISER, BACKBONE

STILL = {"training.lr": 1e-30, "rounds": 1, "clients": 1, "model.widths": "auto"}
COLOUR = blobs(24, side=32, channels=3)


@pytest.mark.parametrize("place", ["hf://lab/robust/linf_eps4.0.ckpt", "hub/lab/robust"])
def test_a_checkpoint_of_the_robustness_library_is_the_start(train, hub, place):
    with rng.fork(0):
        own = timm.create_model("test_resnet").state_dict()
    held = {"module.normalizer.new_mean": torch.zeros(3, 1, 1)}
    for prefix in ("module.model.", "module.attacker.model."):
        held |= {prefix + name: value for name, value in own.items()}
    (hub / "lab/robust").mkdir(parents=True)
    checkpoint = {"model": held, "epoch": 90, "optimizer": {"state": {}}, "amp": None}
    torch.save(
        checkpoint, hub / "lab/robust/linf_eps4.0.ckpt", _use_new_zipfile_serialization=False
    )
    found = weights(train(STILL | {"model.name": "test_resnet", "model.start": place}, data=COLOUR))
    for name in ("layer2.0.conv1.weight", "bn1.running_var"):
        torch.testing.assert_close(found[f"network.{name}"], own[name])


def test_an_open_clip_model_gives_its_image_encoder(train, hub, monkeypatch):
    create, name = timm.create_model, "vit_base_patch32_clip_224"
    small = {"depth": 1, "embed_dim": 12, "num_heads": 2}
    monkeypatch.setattr(timm, "create_model", lambda name, **k: create(name, **small | k))
    block = "visual.transformer.resblocks.0."
    shapes = {
        "visual.conv1.weight": (12, 3, 32, 32),
        "visual.class_embedding": (12,),
        "visual.positional_embedding": (50, 12),
        "visual.proj": (12, 512),
        "token_embedding.weight": (9, 12),
        f"{block}attn.in_proj_weight": (36, 12),
        f"{block}attn.in_proj_bias": (36,),
    }
    layers = {"attn.out_proj": (12, 12), "mlp.c_fc": (48, 12), "mlp.c_proj": (12, 48)}
    layers = {block + k: v for k, v in (layers | {"ln_1": (12,), "ln_2": (12,)}).items()}
    for layer, shape in (layers | {"visual.ln_pre": (12,), "visual.ln_post": (12,)}).items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
    held = {k: torch.randn(shape, generator=rng.generator(0, k)) for k, shape in shapes.items()}
    (hub / "lab/fare").mkdir(parents=True)
    save_file(held, hub / "lab/fare/open_clip_model.safetensors")
    run = train(STILL | {"model.name": name, "model.start": "hf://lab/fare"}, data=COLOUR)
    found = weights(run)["network.blocks.0.attn.qkv.weight"]
    torch.testing.assert_close(found, held[f"{block}attn.in_proj_weight"])
    assert muskox.load_model(run).mean.flatten()[0] == pytest.approx(0.4815, abs=1e-4)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_a_checkpoint_runs_no_code():
    torch.save({"model": MakesAFolder()}, "net.pt")
    with pytest.raises(MuskoxError, match="runs no code"):
        weight_files.read("net.pt")
    assert not Path("made").exists()


def test_a_folder_of_several_files_asks_which():
    for name in ("a.ckpt", "b.ckpt"):
        Path(name).touch()
    with pytest.raises(MuskoxError, match=r"Name one of its files: a\.ckpt"):
        weight_files.find(".")


def test_a_recipes_weights_are_pinned_and_a_run_records_their_hash(
    photo_models, train, monkeypatch
):
    import huggingface_hub

    asked, download = [], huggingface_hub.hf_hub_download

    def spy(repository, file, revision):
        asked.append(revision)
        return download(repository, file, revision)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", spy)
    settings = {"model.name": BACKBONE, "model.stages": 2, "model.adviser": ADVISER, "rounds": 1}
    for _ in range(2):
        run = train(settings, data=blobs(30), out="run")
    assert [len(revision) for revision in asked] == [40, 40]
    for name in (BACKBONE, ADVISER):
        content = (photo_models / "timm" / name / "model.safetensors").read_bytes()
        found = RunFolder(run.path).record().pretrained[name]
        assert found.endswith(f"sha256:{hashlib.sha256(content).hexdigest()}")


def test_a_hub_model_whose_scaling_is_unknown_is_refused(hub):
    with pytest.raises(MuskoxError, match=r"set model\.mean and model\.std"):
        hub_models.normalisation("some/model", None)
