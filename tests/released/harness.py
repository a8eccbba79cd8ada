"""What the tests and `scripts/freeze_release.py` both do with a release's files.

It uses the public interface alone, and none of the other tests' helpers, so that any release can
run it. Stored runs were made from its images, model and loss, so those must never change.
"""

import csv
import io
import json
import lzma
import multiprocessing
import os
import re
import runpy
import shutil
import signal
import socket
import sys
import time
import warnings
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image
from safetensors.numpy import load_file
from torch import nn
from torch.nn.functional import cross_entropy

import muskox

SITES = {"east": ("ant", "bee"), "west": ("bee", "cat")}
_PATIENCE_SECONDS = 300  # it only ends a test that has failed


def read_json(path):
    return json.loads(Path(path).read_text())


RELEASES = {
    path.parent.name: read_json(path)
    for path in sorted(Path(__file__).parent.glob("*/expected.json"))
}


def unpack(source, scratch):
    """Copies a release's files here, as if it had written them here and not in `scratch`."""
    shutil.copytree(source, ".", dirs_exist_ok=True)
    for path in list(Path().rglob("*")):
        if path.suffix == ".xz":
            path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
            path.unlink()
        elif path.suffix in {".json", ".toml"}:
            path.write_text(path.read_text().replace(scratch, Path.cwd().as_posix()))


def make_bands(count=120, seed=0, channels=1):
    """Noise, in which each of three classes has a bright band of its own."""
    generator = np.random.default_rng(seed)
    y = np.arange(count) % 3
    x = generator.integers(0, 100, (count, channels, 16, 16), dtype=np.uint8)
    for image, label in zip(x, y, strict=True):
        image[:, 5 * label : 5 * label + 5] += 150
    return x, y


def save_picture(pixels, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_classes(folder, names, count, seed, channels=1):
    """A subfolder of pictures for each class. One that is named None is left out."""
    for index, (image, label) in enumerate(zip(*make_bands(count, seed, channels), strict=True)):
        if names[label]:
            save_picture(image.transpose(1, 2, 0).squeeze(), f"{folder}/{names[label]}/{index}.png")


def write_pictures():
    """The pictures that stored runs read."""
    names = ("ant", "bee", "cat")
    for seed, (site, held) in enumerate(SITES.items()):
        write_classes(f"sites/{site}", [name if name in held else None for name in names], 45, seed)
    write_classes("photos", names, 24, seed=2, channels=3)
    write_classes("numbered", ("1", "2", "10"), 36, seed=3)
    write_classes("numbered-unseen", ("1", "2", "10"), 12, seed=4)
    for index, (image, label) in enumerate(zip(*make_bands(24, seed=6), strict=True)):
        save_picture(16 * image[0].astype(np.uint16), f"deep/{names[label]}/{index}.png")
    rows = ["file,diagnosis,patient,hospital"]
    for index, (image, label) in enumerate(zip(*make_bands(72, seed=5), strict=True)):
        save_picture(image[0], f"scans/{index}.png")
        patient = index // 2
        rows.append(f"{index}.png,{names[label]},P{patient},{list(SITES)[patient % 2]}")
    Path("scans/labels.csv").write_text("\n".join(rows) + "\n")


def make_portrait(tint):
    """People are made by tinting the public-domain portrait that comes with Matplotlib."""
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).reduce(2)
    return (np.asarray(photo) * np.array(tint)).astype(np.uint8)


def write_household():
    for name, tint in {"Ann": (1, 1, 1), "Bob": (0.55, 0.8, 1)}.items():
        save_picture(make_portrait(tint), f"home/{name}/1.png")
    save_picture(make_portrait((0.6, 1, 0.55)), "stranger.png")


def make_own_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 3))


def own_loss(model, x, y, perturb, context):
    clean = cross_entropy(model(x), y)
    pull = sum((p - context.weights[name]).square().sum() for name, p in model.named_parameters())
    attacked = cross_entropy(model.features_and_logits(perturb())[1], y)
    return clean + attacked + pull + context.prior.sum(), {"clean_loss": clean}


def train(call, out, **more):
    """`call` holds the arguments of `muskox.train` that its user typed."""
    arguments = {"data": call.get("data"), "settings": call["settings"]}
    if call.get("objects"):
        arguments |= {"data": make_bands(), "model": make_own_model(), "objective": own_loss}
    return muskox.train(out=out, progress=False, **arguments, **more)


def read_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def read_table(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def sketch(run):
    """Random projections of the weights. Two sketches lie about as far apart as their weights."""
    weights = load_file(Path(run, "model.safetensors"))
    flat = np.concatenate([weights[name].ravel() for name in sorted(weights)], dtype=float)
    generator, count = np.random.default_rng(0), 32
    buckets = generator.integers(count, size=len(flat))
    signs = generator.choice([-1, 1], len(flat))
    return np.bincount(buckets, signs * flat, count).tolist()


def _run_main(arguments):
    with mock.patch.object(sys, "argv", ["muskox", *map(str, arguments)]):
        runpy.run_module("muskox", run_name="__main__")


def run_command(*arguments):
    """Runs `muskox` in this process, and gives its standard output."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    status, on_terminate = 0, signal.getsignal(signal.SIGTERM)
    with redirect_stdout(out), redirect_stderr(err), warnings.catch_warnings():
        try:
            _run_main(arguments)
        except SystemExit as end:
            status = end.code
        finally:
            signal.signal(signal.SIGTERM, on_terminate)  # a sweep sets its own
    assert not status, err.buffer.getvalue().decode()
    return out.buffer.getvalue().decode()


def ask(*arguments):
    return json.loads(run_command(*arguments, "--json"))


def drop_prose(value):
    """Messages may be reworded."""
    if isinstance(value, dict):
        return {key: drop_prose(each) for key, each in value.items() if key != "message"}
    return [*map(drop_prose, value)] if isinstance(value, list) else value


def read_added_row(board):
    printed = run_command("leaderboard", "--out", board)
    (row,) = (line for line in printed.splitlines() if "Mine" in line)
    return [cell.strip(" *") for cell in row.strip("|").split("|")]


def locate_site(site):
    return [f"{site}.invitation", "--state", f"state/{site}"]


def _run_logged(arguments, environment, log):
    os.environ.update(environment)
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    _run_main(arguments)


@contextmanager
def start_commands(commands):
    """Each runs in a process of its own, with NAME.log. They share one import of the libraries."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "opacus", "matplotlib.figure"])
    with ExitStack() as stack:
        started = {}
        for name, arguments in commands.items():
            given = (arguments, dict(os.environ), Path(f"{name}.log").absolute())
            started[name] = process = context.Process(target=_run_logged, args=given)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield started


def wait_until(condition, started):
    limit = time.monotonic() + _PATIENCE_SECONDS
    while True:
        is_met = condition()
        if time.monotonic() > limit or any(each.exitcode for each in started.values()):
            raise AssertionError("\n".join(Path(f"{name}.log").read_text() for name in started))
        if is_met:
            return
        time.sleep(0.005)


def run_together(commands):
    with start_commands(commands) as started:
        wait_until(lambda: not any(each.is_alive() for each in started.values()), started)


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return f"127.0.0.1:{spare.getsockname()[1]}"


def move_to_a_free_port():
    address = find_free_address()
    for path in (*Path().rglob("federation.toml"), *Path().glob("*.invitation")):
        path.write_text(re.sub(r"127\.0\.0\.1:\d+", address, path.read_text()))
