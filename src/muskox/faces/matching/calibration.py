"""Setting a gallery's radius for its rate of false accepts, from whatever has been measured."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from muskox.errors import counted
from muskox.faces.gallery.contents import Gallery
from muskox.faces.gallery.faces import FaceTable
from muskox.faces.matching import threshold
from muskox.faces.matching.templates import Templates
from muskox.serving.predictor import Floats

MIN_RADIUS = 1e-5  # just above the rounding between batch sizes, and between runtimes


@dataclass(frozen=True)
class Calibration:
    radius: float  # 0 where too little has been measured
    explanation: str


def calibrate(
    gallery: Gallery,
    people: FaceTable,
    templates: Templates,
    strangers: NDArray[np.object_],
    from_strangers: Floats,
) -> Calibration:
    rate, count = gallery.rate, len(set(strangers))
    percent = f"{100 * rate:.3g}% false accepts"
    if not len(people):
        return Calibration(0, "Nobody is enrolled.")
    if scores := gallery.scores:
        radius = scores.radius(templates.counts, rate, from_strangers, count)
        if threshold.has_enough_people(strangers, rate):
            radius = min(radius, threshold.empirical_radius(from_strangers, rate))
        yours = f", and {counted(len(strangers), 'photo')} of {count:,} of yours" if count else ""
        return Calibration(
            max(MIN_RADIUS, radius),
            f"The threshold is set for {percent}, from this model's scores for "
            f"{scores.people:,} strangers{yours}.",
        )
    # A photo under the wrong name would pass for a look-alike.
    is_fair = ~people.trained & ~templates.misplaced
    samples = {
        "enrolled people": (people.names[is_fair], templates.to_others[is_fair]),
        "strangers": (strangers, from_strangers),
    }
    radii = {
        kind: threshold.radius(names, distances, rate)
        for kind, (names, distances) in samples.items()
        if threshold.has_enough_people(names, rate)
    }
    if not radii:
        return Calibration(
            0,
            f"There are too few people to set a threshold for {percent}, and this model's scores "
            "for strangers have not been measured, so only near-certain matches are accepted: "
            "little more than the enrolled photos themselves. It takes "
            f"{math.ceil(1 / rate):,} photos of at least {threshold.FEWEST_PEOPLE} people whom the "
            f"model never trained on, and the gallery has {len(strangers):,} photos of {count:,} "
            "strangers. Put each one's photos in a subfolder of FOLDER, and run: muskox faces "
            "enroll MODEL --strangers FOLDER",
        )
    kind = min(radii, key=radii.__getitem__)
    names = samples[kind][0]
    return Calibration(
        max(MIN_RADIUS, radii[kind]),
        f"The threshold is set for {percent}, on {len(names):,} photos of {len(set(names)):,} "
        f"{kind}.",
    )
