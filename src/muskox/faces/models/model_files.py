"""From what the user typed to a model's bytes and its card."""

import bz2
import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from muskox.errors import MuskoxError, first_line, some
from muskox.events import note
from muskox.faces.models import card, dlib_resnet
from muskox.faces.models.card import Card
from muskox.models.onnx.runtime import read_onnx

SFACE = "sface"
_SFACE_PLACE = "opencv/face_recognition_sface", "face_recognition_sface_2021dec.onnx"
_SFACE_SHA256 = "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79"
_MOST_UNPACKED = 2**26
_CARDS = Path(__file__).parent / "cards"


@dataclass(frozen=True)
class ModelFile:
    name: str
    content: bytes  # in ONNX
    card: Card
    sha256: str  # of the maker's file
    path: Path | None = None  # of an ONNX file of the user's, whose card lies beside it


def is_run(typed: Path) -> bool:
    return (typed.expanduser() / "run.json").exists()


def read(typed: Path) -> ModelFile:
    """A file or folder comes before a known name, as it did before there were any."""
    if not (path := typed.expanduser()).exists():
        if str(typed).lower() == SFACE:
            return _read_published(SFACE, download_sface(), _SFACE_SHA256)
        raise MuskoxError(
            f"{path} does not exist. For dlib's model, download {dlib_resnet.URL} into that "
            f"folder. Or give {SFACE}, an ONNX file or its folder, or a run folder."
        )
    path = _find_model(path) if path.is_dir() else path
    if path.name.lower().endswith((".dat", ".dat.bz2")):
        return _read_published("dlib", path, dlib_resnet.SHA256)
    content, beside = read_onnx(path), card.card_path(path)
    digest = hashlib.sha256(content).hexdigest()
    own = _CARDS / f"{SFACE}.toml" if digest == _SFACE_SHA256 else None
    written = beside if beside.exists() else own
    found = card.read(written) if written else Card()
    return ModelFile(path.resolve().name, content, found, digest, path)


def _find_model(folder: Path) -> Path:
    inside = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    found = [p for p in inside if p.suffix.lower() == ".onnx" or p.name == dlib_resnet.FILE]
    found = found or [p for p in inside if p.name == f"{dlib_resnet.FILE}.bz2"]
    if len(found) > 1:
        names = some([path.name for path in found], 4)
        raise MuskoxError(f"{folder} holds several models: {names}. Name the file to use.")
    if not found:
        raise MuskoxError(
            f"{folder} is not a run folder, and holds no ONNX file and no {dlib_resnet.FILE}. "
            "Give the model first, then the photos."
        )
    return found[0]


def _read_published(name: str, path: Path, sha256: str) -> ModelFile:
    content = read_onnx(path)
    with suppress(OSError):  # a file that is not packed, or is damaged, is judged by its hash
        content = bz2.BZ2Decompressor().decompress(content, _MOST_UNPACKED)
    if hashlib.sha256(content).hexdigest() != sha256:
        raise MuskoxError(
            f"{path} is not the file that {name}'s maker published, so it was not used. Delete it, "
            "and download it again."
        )
    content = dlib_resnet.to_onnx(content) if name == "dlib" else content
    return ModelFile(name, content, card.read(_CARDS / f"{name}.toml"), sha256)


def download_sface() -> Path:
    """A door must start without the internet, so the cache is asked first."""
    import huggingface_hub

    repository, file = _SFACE_PLACE
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, file), str):
        return Path(cached)
    note(f"Downloading {repository} from huggingface.co, once.")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file))
    except Exception as error:  # the hub's errors and its HTTP library's share no other base
        raise MuskoxError(
            f"Cannot download {SFACE}: {first_line(error)}. Or fetch {file} "
            f"from huggingface.co/{repository} yourself, and give that file as the model."
        ) from error
