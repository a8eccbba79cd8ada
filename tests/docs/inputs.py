"""Small stand-ins for the files and variables that the manual expects a reader to have."""

import runpy
import shutil
import struct
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.docs.pages import ROOT
from tests.support import clinics
from tests.support.common import blobs, write_folder
from tests.support.faces_support import foreign_model, portrait, saved

NETS = """
import torch
from torch import nn

model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 2, bias=False))
model[2].weight.data = torch.tensor([[1.0, 1, 0, 0] * 3, [0, 0, 1, 1] * 3])  # top, or bottom
"""


def write_all(folder, data_home):
    shutil.copytree(ROOT / "examples", folder / "examples")
    _write_photos(folder)
    _write_scans(folder)
    _write_faces(folder)
    _write_models(folder)
    for name in ("MNIST", "FashionMNIST"):
        _write_like_mnist(data_home / name / "raw")
    (folder / "cifar10-20pct.npz").touch()  # the benchmark's flags check that it exists


def variables():
    x, y = map(torch.from_numpy, blobs(60, classes=10, side=28))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10))
    return {"x": x, "y": y, "model": model, "loader": DataLoader(TensorDataset(x, y), 16)}


def _write_photos(folder):
    write_folder(folder / "photos", ("cat", "dog"), each=20, channels=3)
    write_folder(folder / "new-photos", ("cat", "dog"), each=2, seed=1, channels=3)
    write_folder(folder / "new-clothes", ("Coat", "Hat"), each=20, side=28)
    Image.open(folder / "new-photos/cat/0.png").save(folder / "photo.jpg")


def _write_scans(folder):
    rows = clinics.write(folder / "scans", "{site}/{patient}_{view}.png", views=2, bits=12)
    (folder / "scans" / rows[0]["file"]).write_text("damaged")
    clinics.table(
        folder / "scans/labels.csv",
        [row | {"file": Path(row["file"]).stem} for row in rows],
        columns=("file", "patient", "site", "label"),
        headers=("File", "Patient ID", "Clinic", "Diagnosis"),
        delimiter=";",
    )
    clinics.write(folder / "new-scans", "{patient}_{view}.png", {"south": 2}, views=1, bits=12)


def _write_faces(folder):
    """This `dlib` holds a stand-in, which needs no download."""
    foreign_model(folder / "dlib/net.onnx")
    face = portrait().crop((72, 30, 192, 180)).reduce(2)
    generator = np.random.default_rng(0)
    for name, people, photos in (("home", 2, 2), ("faces", 5, 2), ("others", 10, 5)):
        for person in range(people):
            tint = generator.uniform(0.6, 1, 3)
            for photo in range(photos):
                pixels = np.asarray(face) * tint * (1 - 0.03 * photo)
                path = folder / name / f"{name}-{person}" / f"{photo}.png"
                saved(Image.fromarray(pixels.astype(np.uint8)), path)
    saved(face, folder / "visitor.jpg")


def _write_models(folder):
    (folder / "nets.py").write_text(NETS)
    published = folder / "hub/timm/resnet18.tv_in1k/model.safetensors"
    published.parent.mkdir(parents=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for path, classes in ((published, 1000), (folder / "tuned.safetensors", 2)):
            save_file(timm.create_model("resnet18", num_classes=classes).state_dict(), path)
    classifier = runpy.run_path(str(folder / "nets.py"))["model"]
    torch.onnx.export(
        classifier,
        (torch.zeros(1, 3, 16, 16),),
        folder / "classifier.onnx",
        input_names=["x"],
        dynamic_axes={"x": {0: "batch"}},
        dynamo=False,
    )


def _write_like_mnist(folder):
    folder.mkdir(parents=True)
    for seed, (part, count) in enumerate((("train", 1000), ("t10k", 20))):
        x, y = blobs(count, classes=10, side=28, seed=seed)
        for kind, array in (("images", x[:, 0]), ("labels", y.astype(np.uint8))):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{part}-{kind}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())
