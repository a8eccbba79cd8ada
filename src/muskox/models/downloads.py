"""Fetching a model's files from huggingface.co, into the cache that its library keeps."""

from muskox.errors import MuskoxError, first_line
from muskox.events import note

WEIGHTS = "model.safetensors"
FROM_SCRATCH = (
    "give a safetensors file as model.start, or set model.pretrained=false to train from scratch"
)


def unavailable(name: str, cause: str, remedy: str) -> MuskoxError:
    return MuskoxError(
        f"Cannot get pretrained weights for {name}: {cause}. Check the connection to "
        f"huggingface.co, {remedy}."
    )


def download(name: str, repository: str, file: str = WEIGHTS, remedy: str = FROM_SCRATCH) -> str:
    import huggingface_hub

    try:
        is_cached = isinstance(huggingface_hub.try_to_load_from_cache(repository, file), str)
        if not (is_cached or file.endswith(".json")):
            note(f"Downloading the pretrained weights {repository} from huggingface.co, once.")
        return huggingface_hub.hf_hub_download(repository, file)
    except Exception as error:  # the hub's errors and its HTTP library's share no other base
        raise unavailable(name, first_line(error), remedy) from error
