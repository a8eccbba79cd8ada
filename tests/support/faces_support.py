"""A tiny model, and people made from one public-domain portrait by tinting it."""

import io
import sys
import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from matplotlib import cbook
from PIL import Image

import muskox
from muskox import files
from muskox.cli.main import main
from muskox.faces.detection import mtcnn_networks
from muskox.faces.embeddings import unit
from muskox.faces.gallery.faces import UNKNOWN, FaceTable
from muskox.models.onnx.builder import INPUT, OnnxBuilder
from muskox.serving import onnx_export
from tests.support.common import TINY, blobs

CLASSES = ["=SUM(A1)", "Zoë\tB", "cat"]
TINTS = {"Ann": (1, 1, 1), "Bob": (0.55, 0.8, 1), "stranger": (0.6, 1, 0.55)}
OWN_FILES = r"(gallery|undo)\.safetensors|\.lock|[0-9a-f]{12}\.jpg"  # of a gallery
FACE_CENTRE = (132, 106)  # in `portrait`


@cache
def _made(root: Path, seed: int) -> Path:
    x, y = blobs(side=32, channels=3)
    arrays = {"x_train": x, "y_train": y, "class_names": np.array(CLASSES)}
    with mock.patch("muskox.report.writer.write_report"):
        settings = TINY | {"seed": seed, "model.widths": [8, 16, 64, 48], "data.split": "iid"}
        return muskox.train(data=arrays, out=root / f"run-{seed}", settings=settings).path


def tiny_run(factory: pytest.TempPathFactory, seed: int = 0) -> Path:
    return _made(factory.getbasetemp(), seed)


def tiny_onnx(factory: pytest.TempPathFactory) -> Path:
    path = factory.getbasetemp() / "tiny.onnx"
    if not path.exists():
        onnx_export.export(tiny_run(factory), path)
    return path


def cache_detector_weights() -> None:
    """Converts them here, where PyTorch is loaded. A process of their own takes seconds."""
    folder = Path(find_spec("facenet_pytorch").origin).with_name("data")
    converted = mtcnn_networks._to_safetensors([folder / name for name in mtcnn_networks._STAGES])
    files.write(mtcnn_networks.cache_file(), converted)


def command(capsys, *arguments, status=0):
    with (
        mock.patch.object(sys, "argv", ["muskox", *map(str, arguments)]),
        warnings.catch_warnings(action="always", category=muskox.MuskoxWarning),
        pytest.raises(SystemExit) as end,
    ):
        main()
    said = capsys.readouterr()
    assert end.value.code == status, said.err
    return said


def portrait(tint=(1, 1, 1)) -> Image.Image:
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).reduce(2)
    return Image.fromarray((np.asarray(photo) * np.array(tint)).astype(np.uint8))


def side_by_side(*photos: Image.Image) -> Image.Image:
    return Image.fromarray(np.hstack(photos))


def no_face() -> Image.Image:
    return Image.linear_gradient("L").convert("RGB")


def saved(photo: Image.Image, path, **options) -> Path:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    photo.save(path, **options)
    return Path(path)


def encoded(photo: Image.Image, kind="PNG") -> bytes:
    photo.save(content := io.BytesIO(), kind)
    return content.getvalue()


def crowd(people: int, photos: int, seed: int, spread=0.7, trained=False) -> FaceTable:
    """Embeddings of made-up people, `spread` times as far from their own centre as centres are."""
    generator = np.random.default_rng(seed)
    centres = generator.normal(size=(people, 1, 32))
    vectors = centres + spread * generator.normal(size=(people, photos, 32))
    count = people * photos
    return FaceTable(
        names=np.repeat(np.array([f"{seed}-{n}" for n in range(people)], object), photos),
        vectors=unit(vectors.reshape(count, 32).astype(np.float32)),
        wobbles=np.full(count, 0.02, np.float32),
        digests=generator.integers(2**62, size=count),
        trained=np.full(count, trained),
        set_aside=np.zeros(count, bool),
        pictures=np.array([f"picture {seed}-{n}".encode() for n in range(count)], object),
    )


def identify(matcher, vectors) -> list[tuple[str, float]]:
    return [(match.nearest or UNKNOWN, match.confidence) for match in matcher.match(vectors)]


def called(name, faces: FaceTable) -> FaceTable:
    return faces.renamed(np.ones(len(faces), bool), name)


def tint_model(path="tints/net.onnx") -> Path:
    """A measured model that goes by colour, and so tells the people of `photo_of` apart."""
    graph = OnnxBuilder("batch", 3, 32, 32)
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(graph.serialise(graph.add("Flatten", graph.add("GlobalAveragePool", INPUT))))
    scores = f"[strangers]\npeople = 85\ncosines = {[[0.9, 0.96, 0.99, 0.996]] * 3}"
    path.with_suffix(".card.toml").write_text(f"mean = [60, 0, 0]\nstd = 255\n{scores}")
    return path


def photo_of(name: str, number: int) -> Path:
    """Each of a person's photos has a slightly different colour."""
    tint = TINTS[name] * np.random.default_rng(number).uniform(0.93, 1, 3)
    return saved(portrait(tint).crop((62, 20, 202, 190)).reduce(2), f"photos/{name}/{number}.png")


CARD = "mean = 127.5\nstd = 127.5\n"


def foreign_model(path="mine/net.onnx", card=CARD, batch="batch", channels_last=False) -> Path:
    """An embedder of someone else's, with the operations that SFace and ArcFace use."""
    draw = np.random.default_rng(0).normal
    graph = OnnxBuilder(batch, 32, 32, 3) if channels_last else OnnxBuilder(batch, 3, 32, 32)
    x = graph.add("Transpose", INPUT, perm=[0, 3, 1, 2]) if channels_last else INPUT
    x = graph.add("Conv", x, draw(size=(6, 3, 3, 3)), strides=[2, 2], pads=[0, 0, 1, 1])
    x = graph.add("BatchNormalization", x, *1 + draw(size=(4, 6)) / 9, epsilon=1e-3)
    x = graph.add("PRelu", x, draw(size=(6, 1, 1)) / 4)
    x = graph.add("Add", x, graph.add("Conv", x, draw(size=(6, 1, 3, 3)), group=6, pads=[1] * 4))
    x = graph.add("AveragePool", x, kernel_shape=[4, 4], strides=[4, 4])
    x = graph.add("Flatten", graph.add("Dropout", x))
    x = graph.add("Gemm", x, draw(size=(24, 96)), draw(size=24), transB=1)
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(graph.serialise(x))
    if card:
        path.with_suffix(".card.toml").write_text(card)
    return path
