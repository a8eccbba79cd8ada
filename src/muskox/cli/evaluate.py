"""`muskox evaluate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from muskox import extras
from muskox.cli.flags import Changes, Plugins, Trade, argument, option, switch
from muskox.errors import MuskoxError

if TYPE_CHECKING:
    from muskox.config.keys import Flat
    from muskox.store.evaluations import Evaluation

_MOST_SIZES = 16
_OUTSIDE_KEYS = (  # what may be set for a model that is only scored
    *("data.", "evaluation.", "report.images", "image_size", "device"),
    *("model.options.", "model.mean", "model.std", "model.enlarge"),
)


def evaluate(
    run: Annotated[
        str,
        argument(
            "RUN | MODEL",
            "A run folder; or an ONNX file, a transformers folder, MODULE:ATTRIBUTE, or a "
            "timm name with --weights.",
        ),
    ],
    data: Annotated[
        str | None, option("NAME_OR_PATH", "Images to score. The default is the run's test set.")
    ] = None,
    suite: Annotated[str | None, option("NAME", "quick, standard, fatcc, flats or none.")] = None,
    eps: Annotated[
        str | None, option("SIZE,...", "Such as 8/255, or 4/255,8/255. The default is the run's.")
    ] = None,
    samples: Annotated[str | None, option("N", "How many images to attack.")] = None,
    weights: Annotated[Path | None, option("FILE", "A safetensors file, for a MODEL.")] = None,
    out: Annotated[
        Path | None, option("DIR", "Where a MODEL's report goes. The default is under runs/.")
    ] = None,
    crop: Annotated[
        str, option("SHARE", "For a MODEL: the middle of each picture, such as 224/256, or none.")
    ] = "auto",
    bgr: Annotated[bool, switch("--bgr", "The MODEL takes blue first.")] = False,
    trade: Trade = "0",
    changes: Changes = None,
    as_json: Annotated[
        bool, switch("--json", "Print the whole result as JSON: a list, for several eps.")
    ] = False,
    _plugins: Plugins = None,
) -> None:
    """Attack a run's model or anyone else's, and write the result into its report."""
    from muskox.config import recipes

    flags = {"evaluation.suite": suite, "evaluation.samples": samples}
    settings = recipes.parse_assignments(changes or [])
    settings |= {key: value for key, value in flags.items() if value is not None}
    sizes = _parse_sizes(eps, is_linf=recipes.load(None, settings).evaluation.norm == "linf")
    if eps is not None:
        settings["evaluation.eps"] = sizes[0] if sizes else eps
    recipes.load(None, settings)

    from muskox import events
    from muskox.cli import terminal

    with events.shown(True):
        if _is_run(run, weights):
            from muskox.evaluation.runs.stored_run import evaluate_run
            from muskox.training.simulation import train_other

            if out or weights or bgr or crop != "auto":
                raise MuskoxError(
                    "A run has its own weights, folder and way to read pictures. Leave out "
                    "--weights, --out, --crop and --bgr."
                )
            folder, found = Path(run), evaluate_run(run, data, settings, train_other, sizes, trade)
        elif trade != "0":
            raise MuskoxError("--trade is for a run folder. An exported file holds its own.")
        else:
            folder, found = _evaluate_external(run, weights, data, settings, sizes, out, crop, bgr)
    for message in dict.fromkeys(warning.message for each in found for warning in each.warnings):
        events.warn(message)
    if as_json:
        plain = [each.plain() for each in found]
        print(json.dumps(plain if plain[1:] else plain[0], indent=2))
    else:
        print(terminal.format_evaluations(folder, found))


def _parse_sizes(typed: str | None, *, is_linf: bool) -> list[float]:
    from muskox.config import keys
    from muskox.config.values import AUTO

    every = [each for each in (typed or "").split(",") if each.strip()]
    if len(every) > _MOST_SIZES:
        raise MuskoxError(f"--eps takes at most {_MOST_SIZES} sizes.")
    if is_linf and every[1:] and all(each.strip().isdecimal() for each in every):
        raise MuskoxError(f"--eps is {typed}. Write each size whole, as in 4/255,8/255 or 0.1,0.3.")
    sizes = (keys.build({"evaluation.eps": each}).evaluation.eps for each in every)
    return list(dict.fromkeys(size for size in sizes if size != AUTO))


def _plugin_path(typed: str) -> str | None:
    from muskox.config import names

    spelt = names.make_speller("model.name")(typed) if ":" in typed else ""
    return spelt if names.is_path(spelt) else None


def _is_run(typed: str, weights: Path | None) -> bool:
    """A name that is no kind of model counts as a run, so that its error speaks of runs."""
    path = Path(typed).expanduser()
    if (path / "run.json").exists():
        return True
    if path.suffix.lower() in {".pt", ".pth", ".ckpt", ".bin", ".safetensors"}:
        raise MuskoxError(
            f"{typed} holds weights alone. Name the network, as MODULE:ATTRIBUTE or by its timm "
            "name, and give a safetensors file with --weights."
        )
    is_model = weights or (path / "config.json").exists() or path.suffix.lower() == ".onnx"
    if is_model or (_plugin_path(typed) and not path.exists()):
        return False
    if path.exists() or len(path.parts) > 1:
        return True
    import timm

    return not timm.is_model(typed)


def _evaluate_external(
    name: str,
    weights: Path | None,
    data: str | None,
    asked: "Flat",
    sizes: list[float],
    out: Path | None,
    crop: str,
    bgr: bool,
) -> tuple[Path, list["Evaluation"]]:
    from muskox import plugin_loader
    from muskox.config import recipes
    from muskox.config.values import SomeShare, validated
    from muskox.evaluation.external import loaders, scoring, transformers_folder

    if data is None:
        raise MuskoxError(f"{name} is not a run, so give the images to score with --data.")
    for key in asked:
        if not key.startswith(_OUTSIDE_KEYS) or key == "evaluation.alone":
            raise MuskoxError(f"{key} belongs to training, and {name} is only scored.")
    given, plugin = recipes.load(None, asked | {"data.source": data}), _plugin_path(name)
    weights, path = weights and weights.expanduser(), Path(name).expanduser()
    share: Any = crop if crop in {"auto", "none"} else validated(SomeShare, crop)
    if share not in {"auto", "none"} and share < 0.25:
        raise MuskoxError(f"--crop is {crop}. Give the share that is kept, from 0.25 to 1.")
    is_folder = (path / transformers_folder.CONFIG).exists()
    if weights and (is_folder or path.suffix.lower() == ".onnx"):
        raise MuskoxError(f"{name} holds its own weights. Leave out --weights.")
    with plugin_loader.permit([*plugin_loader.list_plugins(given), *filter(None, [plugin])]):
        if is_folder:
            model = transformers_folder.read(path)
        elif name.lower().endswith(".onnx"):
            extras.require("onnx")
            from muskox.evaluation.external import onnx_classifier

            is_attacked = given.evaluation.suite != "none" or bool(given.evaluation.attacks)
            model = onnx_classifier.read(path, is_attacked=is_attacked)
        elif plugin:
            model = loaders.load_plugin(plugin, weights, given.model.options)
        else:
            model = loaders.load_timm(name, weights)
        folder, found = scoring.evaluate(model, given, sizes, out, share, bgr)
    return folder.path, found
