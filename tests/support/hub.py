"""A folder that stands in for huggingface.co, with small models for the photo recipe."""

import timm
from safetensors.torch import save_file

from muskox import rng

BACKBONE, ADVISER = "convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m"
_SMALL = {
    BACKBONE: {"depths": (1, 1, 1, 1), "dims": (8, 16, 32, 32), "ls_init_value": 0.5},
    ADVISER: {"depth": 1, "embed_dim": 24, "num_heads": 2, "init_values": 1.0},
}


def serve_folder(monkeypatch, folder):
    def download(repository, file, revision):
        return str((folder / repository / file).resolve(strict=True))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)


def publish_photo_models(monkeypatch, folder):
    """They keep their names, and get narrow layers with random weights."""
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **options: create(name, **_SMALL.get(name, {}) | options)
    )
    for name in _SMALL:
        (path := folder / "timm" / name / "model.safetensors").parent.mkdir(
            parents=True, exist_ok=True
        )
        with rng.fork(1):
            save_file(timm.create_model(name).state_dict(), path)
