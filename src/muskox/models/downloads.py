"""Fetching a model's files from huggingface.co, into the cache that its library keeps."""

from muskox.errors import MuskoxError, first_line
from muskox.events import note

WEIGHTS = "model.safetensors"  # and never a pickled file


def unavailable(name: str, cause: str) -> MuskoxError:
    return MuskoxError(
        f"Cannot get pretrained weights for {name}: {cause}. Check the connection to "
        "huggingface.co, give a safetensors file as model.start, or set model.pretrained=false to "
        "train from scratch."
    )


def download(name: str, repository: str, file: str = WEIGHTS) -> str:
    import huggingface_hub

    try:
        is_cached = isinstance(huggingface_hub.try_to_load_from_cache(repository, file), str)
        if file == WEIGHTS and not is_cached:
            note(f"Downloading the pretrained weights {repository} from huggingface.co, once.")
        return huggingface_hub.hf_hub_download(repository, file)
    except Exception as error:  # the hub's errors and its HTTP library's share no other base
        raise unavailable(name, first_line(error)) from error
