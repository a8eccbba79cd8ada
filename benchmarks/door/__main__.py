"""Measures face recognition at a door: its accuracy, and the speed of the service."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.__main__ import _hardware
from benchmarks.door import accuracy, attacking, frames, household, people, rate, service
from benchmarks.markdown import table
from muskox import MuskoxError


def main(arguments: list[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        report, figures = options.job(options)
    except MuskoxError as error:
        raise SystemExit(str(error)) from error
    print(f"{_hardware()}\n\n{report}")
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps({"hardware": _hardware()} | figures, indent=1) + "\n")


def _split(options: argparse.Namespace) -> tuple[str, dict]:
    counts = people.split(options.people, options.out)
    return ", ".join(f"{count} {part} people" for part, count in counts.items()), counts


def _accuracy(options: argparse.Namespace) -> tuple[str, dict]:
    seen = people.detect(options.people, options.most, options.conditions)
    effort = attacking.Effort(options.attacked, options.steps)
    models = {
        run.name: accuracy.measure(run, seen, options.enrolled, effort) for run in options.runs
    }
    first, found = (
        next(iter(models.values())),
        {c: np.mean([*map(bool, views)]) for c, views in seen.views.items()},
    )
    header = [f"{name} at {rate:.1%}" for name in models for rate in accuracy.RATES]
    rows = [
        [f"{condition}: {kind} accepts"]
        + [_percent(x) for model in models.values() for x in model["conditions"][condition][kind]]
        for condition, kinds in first["conditions"].items()
        for kind in kinds
    ]
    counts = {"people": len(set(seen.names)), "photos": len(seen.names)}
    parts = [
        f"{counts['photos']:,} photos of {counts['people']} people. Faces found: "
        + ", ".join(f"{condition} {share:.1%}" for condition, share in found.items()),
        table(["", *header], rows),
    ]
    asked = {name: getattr(options, name) for name in ("enrolled", "most", "attacked", "steps")}
    return "\n\n".join(parts), counts | asked | {"found": found, "models": models}


def _rate(options: argparse.Namespace) -> tuple[str, dict]:
    everyone, others = (
        folder
        and rate.embed(options.model, folder, options.most, options.cache / f"{folder.name}.npz")
        for folder in (options.people, options.others)
    )
    results = rate.measure_all(options.model, everyone, others, options.households)
    (asked,) = results.pop("set aside")
    header = ["", "Frames", "True", "False", "Within 1%", "False, apart", "Within 1%, apart"]
    rows = [
        [name, str(length), *map(_percent, shares)]
        for name, lengths in results.items()
        for length, *shares in map(dict.values, lengths)
    ]
    questions = table(["Photo", "Set aside"], [[kind, _percent(x)] for kind, x in asked.items()])
    figures = {"households": options.households, "visits": results, "set_aside": asked}
    return f"{table(header, rows)}\n\n{questions}", figures


def _frames(options: argparse.Namespace) -> tuple[str, dict]:
    scenes = frames.measure(options.model, options.people, options.background)
    rows = [[name, *map(str, row.values())] for name, row in scenes.items()]
    return table(["", "Frames", "Found", "Named", "CPU ms"], rows), {"scenes": scenes}


def _dlib(options: argparse.Namespace) -> tuple[str, dict]:
    from benchmarks.door import dlib_pipeline  # it needs `pip install dlib-bin`

    detections = people.detect(options.people, options.most, [])
    figures = dlib_pipeline.measure(options.folder, detections, options.enrolled)
    header = ["Faces found", "True at 1%", "True at 0.1%", "True at 0.6", "False at 0.6"]
    row = [figures["found"], *figures["true"], *figures["as_shipped"].values()]
    return table(header, [[*map(_percent, row)]]), figures


def _household(options: argparse.Namespace) -> tuple[str, dict]:
    seen = people.detect(options.people, options.most, []).aligned()
    with tempfile.TemporaryDirectory(prefix="muskox-benchmark-") as scratch:
        routes = household.measure(
            options.run, seen, options.enrolled, options.households, options.rounds, Path(scratch)
        )
    rows = [
        [route, _percent(sum(each) / len(each)), ", ".join(map(_percent, each))]
        for route, each in routes.items()
    ]
    return table(["Route", "True accepts at 1%", "Each household"], rows), {"routes": routes}


def _service(options: argparse.Namespace) -> tuple[str, dict]:
    figures = service.measure(
        options.model,
        options.gallery,
        options.portrait,
        options.background,
        options.requests,
        options.photos,
    )
    rows = [[name, *map(str, row.values())] for name, row in figures["latency"].items()]
    header = ["720p", "Requests", "Errors", "Median, ms", "95th percentile, ms", "CPU ms"]
    memory = f"Memory after each quarter of the last row, in MiB: {figures['mebibytes']}"
    memory += f". At its peak, after the photos: {figures['peak']}"
    return f"{table(header, rows)}\n\n{memory}", figures


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.{2 if share < 0.01 else 1}f}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.door", description=__doc__)
    jobs = parser.add_subparsers(required=True)

    def job(function, purpose: str, *, on_people: bool = False):
        own = jobs.add_parser(function.__name__.lstrip("_"), help=purpose)
        own.set_defaults(job=function)
        add = own.add_argument
        add("--json", type=Path, metavar="FILE", help="keep the raw figures here")
        if on_people:
            add("--people", type=Path, required=True, help="people whom no model trained on")
            add("--enrolled", type=int, default=10, metavar="N", help="photos that each enrols")
            add("--most", type=int, default=80, metavar="N", help="photos used of each person")
        return add

    add = job(_split, "copy people into training, validation and test folders")
    add("people", type=Path)
    add("--out", type=Path, required=True)
    add = job(_accuracy, "true and false accepts, in each condition", on_people=True)
    add("runs", type=Path, nargs="+", metavar="MODEL")
    add("--conditions", nargs="*", choices=people.CONDITIONS, default=list(people.CONDITIONS))
    add("--attacked", type=int, default=100, metavar="N", help="faces for each attack")
    add("--steps", type=int, default=20, metavar="N", help="steps of each attack")
    add = job(_rate, "the share of households within 1% false accepts, by the visit")
    add("model", type=Path)
    add("--people", type=Path, required=True, help="at least 55 people")
    add("--others", type=Path, help="people of another kind, whose scores are tried too")
    add("--cache", type=Path, required=True, metavar="DIR", help="keeps this model's embeddings")
    add("--most", type=int, default=50, metavar="N", help="photos used of each person")
    add("--households", type=int, default=200, metavar="N")
    add = job(_frames, "faces in dark, grey and very large frames")
    add("model", type=Path)
    add("--people", type=Path, required=True, help="close crops of heads, 12 of each person")
    add("--background", type=Path, required=True, help="a photo with no face")
    add = job(_dlib, "dlib's own pipeline, on the same photos", on_people=True)
    add("folder", type=Path, help="of dlib's network and its 5-point landmarks")
    add = job(_household, "a run as it is, against training on the household", on_people=True)
    add("run", type=Path)
    add("--households", type=int, default=3, metavar="N")
    add("--rounds", type=int, default=4, metavar="N")
    add = job(_service, "the latency of 720p frames, and memory under 8 clients")
    add("model", type=Path)
    add("--gallery", type=Path, required=True)
    add("--portrait", type=Path, required=True, help="a photo of one person")
    add("--background", type=Path, help="a photo with no face, to fill the frame")
    add("--photos", type=Path, nargs="*", default=[], help="large ones, for the peak of memory")
    add("--requests", type=int, default=400, metavar="N")
    return parser


if __name__ == "__main__":
    main()
