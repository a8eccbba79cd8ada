"""Has the installed muskox write the files that every later release must open.

    python -m scripts.freeze_release /srv/muskox tests/released/COMMIT

Runs record where their data was, so the first folder, which is scratch, needs a neutral name. The
leaderboard's row needs MNIST and Fashion-MNIST in $MUSKOX_DATA, or else downloads them.
"""

import json
import lzma
import os
import shutil
import sys
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import onnx
import psutil
import timm
from PIL import Image
from safetensors.numpy import load_file, save_file

import muskox
from tests.released import harness
from tests.released.harness import ask, read_json, read_metrics, run_command

HALFWAY = 2
SCORED = {"evaluation.samples": 8, "evaluation.attacks": ["fgsm", "pgd"], "evaluation.every": 2}
PLAIN = {"rounds": 2 * HALFWAY, "device": "cpu", "threads": 1} | SCORED
SMALL = PLAIN | {"model.widths": [4, 8, 16, 16]}
SHORT = SMALL | {"training.epochs": 1, "training.batch_size": 16, "attack.eps": 0.05}
# Noise differs each time. A low rate in the second half keeps a resumed run apart from a new one.
PRIVATE = SHORT | {
    "privacy.epsilon": 8,
    "training.lr_schedule": "step",
    "training.milestones": [0.5],
}
FINISHED = {"settings": SMALL | {"data.share": 0.1, "attack.eps": 0.05, "evaluation.last": 2}}
UNFINISHED = {
    "defaults": {"settings": SMALL | {"data.share": 0.02}},
    "labelled": {"data": "scans", "settings": SMALL},
    "colour": {
        "data": "photos",
        "settings": PLAIN
        | {"precision": "float32", "model.freeze": ["conv1", "layer1", "layer2", "layer3"]},
    },
    "stateful": {
        "data": "numbered",
        "settings": SHORT
        | {"clients": 3, "objective.name": "fatcc", "objective.alpha": 2}
        | {"training.optimizer": "adamw", "server.aggregator": "fedadam", "server.average": 0.5},
    },
    "control-variates": {
        "data": "numbered",
        "settings": SHORT | {"clients": 3, "objective.name": "scaffold", "server.momentum": 0.5},
    },
    "private": {"data": "scans", "settings": PRIVATE},
    "objects": {"objects": True, "settings": SHORT},
}
SWEEP = """\
rounds = 4
threads = 1
device = "cpu"
data.share = 0.1
model.widths = [4, 8, 16, 16]
attack.eps = 0.05
evaluation = { samples = 8, attacks = ["fgsm", "pgd"], every = 0 }

[grid]
objective.name = ["fst", "fedpgd", "mart"]
"""
MASKED = PRIVATE | {
    "privacy.secure_aggregation": True,
    "privacy.min_sites": 2,
    "data.classes": "ant,bee,cat",
}
# The tests write these again, or muskox does. The last row holds faces.
LEFT_OUT = (
    *("*.html", "*.log", "*lock", ".serving", "attacks", "logs", "results", "data-home"),
    *("sites", "photos", "scans", "numbered", "numbered-unseen", "deep"),
    *("home", "stranger.png", "people", "crops"),
)
LARGE = 200_000  # bytes, above which a file is stored compressed


def to_flags(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def stop_halfway(line):
    if line["round"] == HALFWAY:
        raise KeyboardInterrupt


def has_two_checkpoints(run):
    return len([*Path().glob(f"{run}/checkpoint*.safetensors")]) == 2


@contextmanager
def stand_in_for_the_hub():
    """ResNet-18's weights repeat a few numbers, so that its 11 MB compress to almost nothing."""
    pattern = np.random.default_rng(0).standard_normal(251).astype(np.float32)
    weights = {
        name: each.numpy() for name, each in timm.create_model("resnet18").state_dict().items()
    }
    for name, each in weights.items():
        if each.ndim > 1:
            weights[name] = np.resize(pattern, each.shape) / each[0].size ** 0.5
    with TemporaryDirectory() as folder:
        save_file(weights, file := f"{folder}/model.safetensors")
        with mock.patch("huggingface_hub.hf_hub_download", return_value=file):
            yield


def write_runs():
    finished = harness.train(FINISHED, None).path.as_posix()
    with stand_in_for_the_hub():
        for out, call in UNFINISHED.items():
            with suppress(KeyboardInterrupt):
                harness.train(call, out, on_round=stop_halfway)
    return finished


def write_sweep():
    """One row is done, one is killed on its way, and one has not begun."""
    Path("sweep.toml").write_text(SWEEP)
    command = ["sweep", "sweep.toml", "--out", "sweep", "--jobs", "1"]
    run_command(*command, "--only", "objective.name=fst")
    with harness.start_commands(
        {"sweep": [*command, "--only", "objective.name=fedpgd"]}
    ) as started:
        harness.wait_until(lambda: has_two_checkpoints("sweep/runs/*fedpgd*"), started)
        for worker in psutil.Process(started["sweep"].pid).children():
            worker.suspend()
            started["sweep"].kill()
            worker.kill()
    assert not any(Path("sweep").glob("runs/*fedpgd*/model.safetensors")), "It was killed too late."
    return command


def write_leaderboard():
    row = {"objective.name": "fst", "rounds": 3}
    run_command("leaderboard", "--out", "board", "--add", "Mine", "--jobs", "1", *to_flags(row))
    shutil.rmtree("board/runs")  # 8 MB of a sweep's runs, which the row does not need


def write_federation():
    """A finished masked run, and then a second one that is killed halfway."""
    run_command("federation", "init", "--address", harness.find_free_address())
    run_command("federation", "invite", "east")
    run_command("federation", "invite", "west", "--expires", "2999-01-01")

    def make_commands(run, settings):
        return {"serve": ["federation", "serve", "--out", run, *to_flags(settings)]} | {
            site: [
                *("federation", "join", f"{site}.invitation", "--data", f"sites/{site}"),
                *("--out", f"{run}-at-{site}", "--state", f"state/{site}"),
                *("--set", "report.counts=true"),
            ]
            for site in harness.SITES
        }

    first = make_commands("federated", MASKED | {"rounds": HALFWAY, "privacy.epsilon": "none"})
    harness.run_together(first)
    second = make_commands("masked", MASKED)
    with harness.start_commands(second) as started:
        harness.wait_until(lambda: has_two_checkpoints("masked"), started)
        started["serve"].kill()
    assert len(read_metrics("masked")) == HALFWAY, "It was killed too late."
    return first["serve"], second


def write_exports():
    """Pictures of 12 bits give the model a window, and only then is its export in format 2."""
    settings = SMALL | {"rounds": HALFWAY, "data.split": "iid"}
    harness.train({"data": "deep", "settings": settings}, "classifier")
    run_command("export", "classifier", "--out", "model.onnx")
    command = ["evaluate", "model.onnx", "--data", "deep", "--out", "outside", "--eps", "0.1"]
    command += ["--set", "evaluation.attacks=fgsm,pgd"]
    run_command(*command)
    return command


def write_face_model():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        embedder (float[N, 3, 32, 32] pixels) => (float[N, 24] embedding) {
            a = Conv <strides = [4, 4]> (pixels, filters)
            b = Relu (a)
            c = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (b)
            d = Flatten (c)
            embedding = MatMul (d, projection)
        }""")
    generator = np.random.default_rng(0)
    for name, shape in {"filters": (6, 3, 4, 4), "projection": (96, 24)}.items():
        values = generator.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    Path("face-model").mkdir()
    onnx.save(model, "face-model/net.onnx")
    Path("face-model/net.card.toml").write_text(
        'format = 1\nmean = 127.5\nstd = 127.5\ncolours = "BGR"\n'
    )
    for person, tint in enumerate(generator.uniform(0.5, 1, (12, 3))):
        for angle in range(6):
            photo = Image.fromarray(harness.make_portrait(tint)).reduce(2).rotate(2 * angle)
            harness.save_picture(np.asarray(photo), f"people/{person}/{angle}.png")
    run_command("faces", "measure", "face-model", "people")
    run_command("faces", "enroll", "face-model", "home")
    run_command("faces", "prepare", "people", "--out", "crops")
    settings = {"rounds": 1, "training.steps": 2, "device": "cpu", "precision": "float32"}
    flags = to_flags(settings | {"report.images": False})
    run_command("faces", "harden", "face-model", "--data", "crops", "--out", "hardened", *flags)
    run_command("faces", "enroll", "hardened", "home", "--gallery", "hardened-gallery")


def list_questions(finished, outside):
    """Commands whose answers must not change. All but the last of each prepare for it."""
    recognize, new = ["faces", "recognize"], ["--gallery", "new"]
    questions = {
        "stored-scores": [["evaluate", finished]],
        "new-scores": [["evaluate", finished, "--eps", "0.1"]],
        "outside-scores": [outside],
        "run-predicts": [["predict", "classifier", "deep/ant"]],
        "export-predicts": [["predict", "model.onnx", "deep/ant"]],
        "gallery-lists": [["faces", "list"]],
        "gallery-recognizes": [[*recognize, "face-model", "home", "stranger.png"]],
        "card-calibrates": [
            ["faces", "enroll", "face-model", "home", *new],
            ["faces", "list", *new],
        ],
        "hardened-run-recognizes": [
            [*recognize, "hardened", "home", "--gallery", "hardened-gallery"]
        ],
        "coordinator-status": [["federation", "status"]],
    }
    for site in harness.SITES:
        questions[f"{site}-status"] = [["federation", "status", *harness.locate_site(site)]]
    return questions


@contextmanager
def open_a_copy(stored, scratch):
    """As a test does."""
    with TemporaryDirectory() as folder, chdir(folder):
        harness.unpack(stored, scratch)
        harness.write_pictures()
        harness.write_household()
        harness.move_to_a_free_port()
        yield


def record_answer(commands, scratch):
    for command in commands[:-1]:
        run_command(*command)
    text = json.dumps(harness.drop_prose(ask(*commands[-1]))).replace(
        Path.cwd().as_posix(), scratch
    )
    return {"commands": commands, "answer": json.loads(text)}


def record_ending(run, stored):
    """`travelled` is how far the weights moved after the stored checkpoint, to scale tolerances."""
    final = load_file(Path(run, "model.safetensors"))
    moves = [
        (final[name.removeprefix("weights/")] - each).ravel()
        for name, each in load_file(stored / run / "checkpoint.safetensors").items()
        if name.startswith("weights/") and each.dtype.kind == "f"
    ]
    return {
        "sketch": harness.sketch(run),
        "travelled": float(np.linalg.norm(np.concatenate(moves))),
        "summary": pick(read_json(Path(run, "summary.json")), "classes", "rounds", "privacy"),
        "metrics": [
            pick(line, "round", "lr", "loss")
            | {"clients": [pick(each, "client", "epsilon") for each in line["clients"]]}
            for line in read_metrics(run)
        ],
    }


def pick(values, *keys):
    return {key: values[key] for key in keys if values.get(key) is not None}


def record_run(out, call, stored):
    harness.train(call, out, same_code=True)
    return {"call": call, "ending": record_ending(out, stored)}


def record_sweep(command, stored):
    run_command(*command)
    runs = [path.as_posix() for path in sorted(Path("sweep/runs").iterdir())]
    begun = [run for run in runs if (stored / run).exists()]
    killed = [run for run in begun if not (stored / run / "model.safetensors").exists()]
    return {
        "command": command,
        "table": harness.read_table("sweep/results/sweep/table.csv"),
        "endings": {run: record_ending(run, stored) for run in killed},
    }


def record_federation(commands, stored):
    harness.run_together(commands)
    run = commands["serve"][commands["serve"].index("--out") + 1]
    return {"commands": commands, "run": run, "ending": record_ending(run, stored)}


def record_site(site):
    where = harness.locate_site(site)
    return {
        "fingerprint": run_command("federation", "fingerprint", *where),
        "at_the_end": pick(
            ask("federation", "status", *where), "round", "ended", "epsilon", "unprotected_runs"
        ),
    }


def store(scratch, stored):
    shutil.copytree(scratch, stored, ignore=shutil.ignore_patterns(*LEFT_OUT))
    for path in list(stored.rglob("*.safetensors")):
        if path.stat().st_size > LARGE:
            Path(f"{path}.xz").write_bytes(lzma.compress(path.read_bytes()))
            path.unlink()


def freeze(scratch, stored):
    harness.write_pictures()
    harness.write_household()
    write_leaderboard()
    os.environ["MUSKOX_DATA"] = str(scratch / "data-home")
    finished, sweep, outside = write_runs(), write_sweep(), write_exports()
    serve_again, federation = write_federation()
    write_face_model()
    store(scratch, stored)

    name = scratch.as_posix()
    expected = {"scratch": name, "finished": {finished: FINISHED}, "serve_again": serve_again}
    expected["questions"] = {}
    for question, commands in list_questions(finished, outside).items():
        with open_a_copy(stored, name):
            expected["questions"][question] = record_answer(commands, name)
    with open_a_copy(stored, name):
        expected["leaderboard"] = harness.read_added_row("board")
        expected["splits"] = {"classifier": muskox.open_run("classifier").split()}
        expected["unfinished"] = {
            out: record_run(out, call, stored) for out, call in UNFINISHED.items()
        }
        expected["sweep"] = record_sweep(sweep, stored)
        expected["federation"] = record_federation(federation, stored)
        expected["sites"] = {site: record_site(site) for site in harness.SITES}
    (stored / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    scratch, stored = (Path(each).absolute() for each in sys.argv[1:])
    scratch.mkdir(parents=True)
    with chdir(scratch):
        freeze(scratch, stored)
    shutil.rmtree(scratch)  # so that no test passes by reading it
