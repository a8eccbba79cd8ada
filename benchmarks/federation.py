"""What a round costs at three sites on loopback, beside the same round in a simulation.

    python -m benchmarks.federation simulation masked [unmasked] [slow] [flower]

`slow` is masked, through `benchmarks.slow_link`. `flower` is a ResNet-18 under Flower's SecAgg+.
Without --photos the sites hold 20 images each, so that training does not hide the difference.
With --whole it times the whole job instead, until the last process has scored the model and ended.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks import markdown

Commands = list[list[str]]  # the coordinator's comes first

_MUSKOX = [sys.executable, "-m", "muskox"]
_SITES = ("a", "b", "c")
_SMALL_WORK = ["model.pretrained=false", "model.small_stem=false", "objective.name=fatcc"]
_OF_A_ROUND = ["Seconds a round", "CPU seconds, of all", "Of the coordinator", "Its peak MiB"]
_OF_A_JOB = ["Seconds in all", "Of those, in rounds", "Clean", "Robust"]
_FLOWER_APP = """
project = { name = "peer", version = "1.0.0" }
[tool.flwr.app]
publisher = "peer"
components.serverapp = "benchmarks.contenders.stock_flower:server"
components.clientapp = "benchmarks.contenders.stock_flower:client"
config.metrics = "run/metrics.jsonl"
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.federation", description=__doc__)
    ways = ["simulation", "masked", "unmasked", "slow", "flower"]
    parser.add_argument("ways", nargs="+", choices=ways)
    parser.add_argument("--model", choices=["cnn", "resnet18"], default="resnet18")
    parser.add_argument("--photos", type=Path, help="a folder of classes, for the default job")
    parser.add_argument("--rounds", type=int, default=6, help="timed rounds")
    parser.add_argument("--warm-up", type=int, default=2, help="rounds before those")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--whole", action="store_true", help="time the job from start to end")
    options, rows = parser.parse_args(), []
    if options.whole and "flower" in options.ways:
        parser.error("Flower's processes never end, so --whole cannot time them")
    small = [f"model.name={options.model}", "training.epochs=1", "evaluation.every=0", *_SMALL_WORK]
    settings = ["device=cpu", "threads=1", *([] if options.photos else small), *options.set]
    flags = ["--out", "run", *(part for each in settings for part in ("--set", each))]
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for way in options.ways:
        with tempfile.TemporaryDirectory(prefix="muskox-benchmark-") as scratch:
            _write_sites(root := Path(scratch), options.photos)
            commands = _prepare_flower(root) if way == "flower" else _prepare(root, way, flags)
            with _start(root, commands) as processes:
                if options.whole:
                    rows.append([way, *_time_job(root, processes)])
                else:
                    rows.append([way, *_time_rounds(root, processes, options)])
    print(markdown.table(["", *(_OF_A_JOB if options.whole else _OF_A_ROUND)], rows))


def _write_sites(root: Path, photos: Path | None) -> None:
    pixels = np.random.default_rng(0).integers(0, 256, (60, 32, 32, 3), np.uint8)
    files = sorted(photos.glob("*/*")) if photos else [Path(f"{n % 2}/{n}.png") for n in range(60)]
    for number, file in enumerate(files):
        path = root / "sites" / _SITES[number % len(_SITES)] / file.parent.name / file.name
        path.parent.mkdir(parents=True, exist_ok=True)
        if photos:
            path.write_bytes(file.read_bytes())
        else:
            Image.fromarray(pixels[number]).save(path)


def _find_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return str(spare.getsockname()[1])


def _prepare(root: Path, way: str, flags: list[str]) -> Commands:
    if way == "simulation":
        return [[*_MUSKOX, "train", "--data", "sites", "--set", "data.split=folders", *flags]]
    federation, port = [*_MUSKOX, "federation"], _find_port()
    own = _find_port() if way == "slow" else port
    init = ["init", "--address", f"127.0.0.1:{port}", "--listen", f"127.0.0.1:{own}"]
    for command in (init, *(["invite", site] for site in _SITES)):
        subprocess.run([*federation, *command], cwd=root, check=True, capture_output=True)
    serve = [*federation, "serve", *flags, f"--set=privacy.secure_aggregation={way != 'unmasked'}"]
    joins = [
        [*federation, "join", f"{s}.invitation", f"--data=sites/{s}", f"--state={s}", "--unmasked"]
        for s in _SITES
    ]
    proxy = [sys.executable, "-m", "benchmarks.slow_link", port, own]
    return [serve, *joins, *[proxy] * (way == "slow")]


def _prepare_flower(root: Path) -> Commands:
    os.environ.update(FLWR_HOME=str(root), FLWR_TELEMETRY_ENABLED="0")
    for switch in ("UPDATE_CHECK", "RUNTIME_DEPENDENCY_INSTALLATION"):
        os.environ[f"FLWR_DISABLE_{switch}"] = "1"
    address = f"127.0.0.1:{(port := _find_port())}"
    (root / "config.toml").write_text(
        f'[superlink]\ndefault = "hub"\nhub = {{ address = "{address}", insecure = true }}'
    )
    for folder in ("app", "run"):
        (root / folder).mkdir()
    (root / "app" / "pyproject.toml").write_text(_FLOWER_APP)
    listen = ["--insecure", "--host", "127.0.0.1", "--port"]
    nodes = [["flower-supernode", "--superlink", address, *listen, _find_port()] for _ in _SITES]
    run = ["sh", "-c", "for try in $(seq 20); do sleep 5; flwr run app hub && exit; done; false"]
    return [["flower-superlink", *listen, port], *nodes, run]


@contextmanager
def _start(root: Path, commands: Commands) -> Iterator[list[psutil.Popen]]:
    with ExitStack() as stack:
        log, processes = stack.enter_context((root / "log").open("wb")), []
        for command in commands:
            processes.append(psutil.Popen(command, cwd=root, stdout=log, stderr=log))
            stack.callback(_end, processes[-1])
        yield processes


def _check(root: Path, processes: list[psutil.Popen]) -> None:
    if any(each.poll() for each in processes):
        raise SystemExit(f"A command failed:\n{(root / 'log').read_text()}")


def _time_job(root: Path, processes: list[psutil.Popen]) -> list[str]:
    started, ending = time.monotonic(), processes[: 1 + len(_SITES)]  # a slow link comes last
    while None in [each.poll() for each in ending]:
        _check(root, processes)
        time.sleep(0.2)
    seconds = time.monotonic() - started
    _check(root, processes)
    summary = json.loads((root / "run" / "summary.json").read_text())
    shares = (
        "" if summary[name] is None else f"{summary[name]:.1%}" for name in ("clean", "robust")
    )
    return [f"{seconds:.0f}", f"{summary['training_seconds']:.0f}", *shares]


def _time_rounds(
    root: Path, processes: list[psutil.Popen], options: argparse.Namespace
) -> list[str]:
    """Saving is included."""
    metrics, clocks, peak = root / "run" / "metrics.jsonl", [], 0
    for due in (options.warm_up, options.warm_up + options.rounds):
        watched = _list_family(processes[0]) if clocks else []
        while not metrics.exists() or (done := metrics.read_bytes().count(b"\n")) < due:
            _check(root, processes)
            peak = max(peak, sum(each.memory_info().rss for each in watched))
            time.sleep(0.03)
        used = [sum(sum(p.cpu_times()[:4]) for p in _list_family(each)) for each in processes]
        clocks.append(np.array([done, time.monotonic(), sum(used), used[0]]))
    timed, *spent = clocks[1] - clocks[0]
    return [*(f"{each / timed:.2f}" for each in spent), markdown.mebibytes(peak)]


def _list_family(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def _end(process: psutil.Process) -> None:
    for each in (family := _list_family(process)):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    psutil.wait_procs(family, 10)


if __name__ == "__main__":
    main()
