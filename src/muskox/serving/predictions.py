"""Classifying picture files, which are read exactly as training reads them."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muskox.config.values import UNLABELLED, Share, SomeShare, names_of, validated
from muskox.data import class_names
from muskox.data.decoders import image_files
from muskox.data.readers.folder import file_tree
from muskox.errors import MuskoxError, counted, some, suggestion
from muskox.events import warn
from muskox.serving.predictor import Floats, Predictor

_TOP = 5
_BATCH_VALUES = 2**20
_MOST_IN_BATCH = 256
_READERS = 4  # more would hold too many full-size photos at once


@dataclass(frozen=True)
class Options:
    """What --prevalence and --abstain ask for."""

    prevalence: list[float] | None = None  # by default, the training images'
    least: float = 0  # the probability below which the model abstains


def find_pictures(paths: Sequence[Path], *, scans: bool = False) -> list[Path]:
    """The files that were named, and the pictures in the folders, in the order given."""
    found = []
    for path in map(Path.expanduser, paths):
        if path.is_dir():
            listing = file_tree.list_files(path, scans=scans)
            found += [path / picture for picture in listing.pictures]
            if others := listing.others:
                count = counted(len(others), "file")
                warn(f"Skipped {count} in {path} of other kinds than pictures: {some(others, 20)}.")
        elif path.is_file():
            found.append(path)
        else:
            raise MuskoxError(f"{path} is not a file or a folder. Give pictures, or their folders.")
    return found


def parse_options(model: Predictor, prevalence: str | None, abstain: str | None) -> Options:
    least = 0 if abstain is None else validated(Share, abstain)
    if prevalence is None:
        return Options(None, least)
    if model.population is None:
        raise MuskoxError(
            "This model does not know its training images' prevalence, so --prevalence cannot "
            "correct for it. Give its training command again, which trains nothing, and export "
            "anew."
        )
    if prevalence.strip().lower() == "equal":
        return Options([1 / len(model.classes)] * len(model.classes), least)
    shares, stated = np.array(model.population.prevalence), {}
    for name, _, share in (each.rpartition("=") for each in names_of(prevalence)):
        if (place := class_names.positions([name.strip()], model.classes)[0]) < 0:
            hint = suggestion(name or share, model.classes)
            raise MuskoxError(
                f"--prevalence takes CLASS=SHARE, such as tumour=2%, or equal. {hint}"
            )
        stated[place] = validated(SomeShare, share)
    rest, total = [n for n in range(len(shares)) if n not in stated], sum(stated.values())
    if total >= 1 if rest else abs(total - 1) > 0.01:
        raise MuskoxError(
            f"The shares in --prevalence add up to {total:.0%}, and all classes' are 100%."
        )
    shares[rest] *= (1 - total) / (shares[rest].sum() or 1)
    shares[list(stated)] = list(stated.values())
    return Options(shares.tolist(), least)


def predict(model: Predictor, paths: Sequence[Path], options: Options) -> Iterator[dict[str, Any]]:
    """One result for each path, in order. That of an unreadable picture has an `error`."""
    if model.classes == [UNLABELLED]:
        raise MuskoxError("This is a face model, which has no classes. Use `muskox faces enroll`.")
    unlike: list[str] = []
    channels, height, width = model.input_shape
    size = min(_MOST_IN_BATCH, math.ceil(_BATCH_VALUES / (channels * height * width)))

    def read(path: Path) -> NDArray[np.uint8] | str:
        try:
            frame: image_files.Frame | None = "pad" if model.pad else None
            return image_files.decode(path, channels, (height, width), model.window, frame)
        except image_files.UnreadableError as error:
            return str(error)
        except image_files.UnsupportedError as error:
            return str(error.__cause__)

    with image_files.own_pixel_limit(), ThreadPoolExecutor(_READERS) as pool:
        for start in range(0, len(paths), size):
            batch = paths[start : start + size]
            decoded = list(pool.map(read, batch))
            readable = [pixels for pixels in decoded if not isinstance(pixels, str)]
            logits: Iterator[Floats] = iter(
                model.run_uint8(np.stack(readable))[0] if readable else []
            )
            for path, pixels in zip(batch, decoded, strict=True):
                if isinstance(pixels, str):
                    yield {"path": str(path), "error": pixels}
                else:
                    result = {"path": str(path)} | _classify(next(logits), model, options)
                    if model.population and (how := model.population.how_unlike(pixels)):
                        result["unlike"] = how
                        unlike.append(f"{path} ({how})")
                    yield result
    if unlike:
        warn(
            f"Distrust the answers for {counted(len(unlike), 'picture')} unlike all that the model "
            f"was trained on: {some(unlike, 10)}."
        )


def _classify(logits: Floats, model: Predictor, options: Options) -> dict[str, Any]:
    """The answer is the one that the report scored. Prevalence moves only the probabilities."""
    answer, population = int(logits.argmax()), model.population
    odds = (
        population.log_odds(logits, options.prevalence) if population else logits.astype(np.float64)
    )
    shares = np.exp(odds - odds.max())
    shares /= shares.sum()
    others = [index for index in np.argsort(-odds, kind="stable")[:_TOP] if index != answer]
    top = [
        {"class": model.classes[index], "probability": round(float(shares[index]), 6)}
        for index in [answer, *others][:_TOP]
    ]
    return top[0] | {"top": top} | ({"class": None} if shares[answer] < options.least else {})
