"""Fetching a model's files from huggingface.co, into the cache that its library keeps."""

import hashlib
from pathlib import Path

from muskox.errors import MuskoxError, first_line
from muskox.events import note

WEIGHTS = "model.safetensors"
FROM_SCRATCH = (
    "give a safetensors file as model.start, or set model.pretrained=false to train from scratch"
)
# The commits that the recipes were tuned on. Any other repository is taken as it is today.
_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "timm/convnext_tiny.fb_in22k": "342f2588bb2ea79d793d0712c9be16ec6ae0149a",
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/resnet34.tv_in1k": "1b7b21cca82ff974d341713f777bf740c2db38c4",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}


def describe(path: str) -> str:
    """A downloaded file's commit, which names its folder in the cache, and its hash."""
    with Path(path).open("rb") as file:
        return f"{Path(path).parent.name} sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def unavailable(name: str, cause: str, remedy: str) -> MuskoxError:
    return MuskoxError(
        f"Cannot get pretrained weights for {name}: {cause}. Check the connection to "
        f"huggingface.co, {remedy}."
    )


def download(name: str, repository: str, file: str = WEIGHTS, remedy: str = FROM_SCRATCH) -> str:
    import huggingface_hub

    revision = _REVISIONS.get(repository)
    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
        if not (isinstance(cached, str) or file.endswith(".json")):
            note(f"Downloading the pretrained weights {repository} from huggingface.co, once.")
        return huggingface_hub.hf_hub_download(repository, file, revision=revision)
    except Exception as error:  # the hub's errors and its HTTP library's share no other base
        raise unavailable(name, first_line(error), remedy) from error
