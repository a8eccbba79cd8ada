"""Sites for the federation's tests, and the faults that they can have."""

import json
import sys
import time
from pathlib import Path

import torch

import muskox
from muskox.federation.protocol import messages
from muskox.federation.site.join import Site
from muskox.federation.transport.interface import Packet
from tests.support.common import TINY, write_folder

CLASSES = {"east": ("ant", "bee"), "north": ("bee", "cat", "dog"), "west": ("ant", "dog")}
FOUR = ("east", "north", "south", "west")
DEFAULT = {key: value for key, value in TINY.items() if key != "clients"} | {"threads": 1}
SETTINGS = DEFAULT | {"privacy.secure_aggregation": False}  # which gives the simulation's bits
MASKED = {"privacy.secure_aggregation": "auto", "data.classes": "ant,bee,cat,dog"}
FATCC = SETTINGS | {"objective.name": "fatcc", "objective.alpha": 2}
FLATS = SETTINGS | {
    "rounds": 4,
    "attack.name": "ffgsm",
    "schedule.sampled": 2,
    "schedule.n_a": 1,
    "schedule.method": "II",
    "schedule.abr": 0.5,
    "corruption.kind": "dark",
    "corruption.clients": 1,
}
# Each fault, and the reason that the coordinator gives for dropping the reply.
REASONS = {
    "nan": "holds NaN or infinity",
    "huge values": "holds absurdly large values",
    "shape": "has shape [1], not",
    "type": "is torch.float16, not torch.float32",
    "missing tensor": "it holds other tensors than the model's",
    "negative count": "it counts -5 examples",
    "huge count": "it counts 1000000000 examples",
    "wrong round": "it is for round 0",
    "garbage": "its tensors cannot be read",
    "other header": "it is not the reply that is due",
}


class Killed(BaseException):
    pass


def write_sites(root, classes=CLASSES, **shape):
    for index, (site, names) in enumerate(classes.items()):
        write_folder(Path(root) / site, names, each=10 + 3 * index, seed=index, **shape)
    return Path(root)


def simulated(root, settings, out):
    settings = settings | {"data.split": "folders", "evaluation.suite": "none"}
    return muskox.train(data=root, out=out, settings=settings, progress=False)


def spoilt(reply, fault):
    header, groups = json.loads(reply.header), messages.unpack(reply.tensors)
    weights = groups["weights"]
    name = max(weights)
    match fault:
        case "nan":
            weights[name].view(-1)[0] = torch.nan
        case "huge values":
            weights[name] += 1e30
        case "shape":
            weights[name] = torch.zeros(1)
        case "type":
            weights[name] = weights[name].half()
        case "missing tensor":
            del weights[name]
        case "large" | "very large":
            weights["padding"] = torch.rand(2**13 if fault == "large" else 2**22)
        case "negative count":
            header["examples"] = -5
        case "huge count":
            header["examples"] = 10**9
        case "wrong round":
            header["round"] = 0
        case "garbage":
            return Packet(reply.header, b"\x80\x04not tensors")
        case "other header":
            header = ["hello"]
    return Packet(json.dumps(header).encode(), messages.pack(**groups))


def round_of(request):
    """The round of a request to train, or else None."""
    return json.loads(request.header).get("task", {}).get("round")


def stage_of(header):
    """As "confirm" and 2 in a round of training, or "confirm point" and 2 in another sum."""
    request = json.loads(header)
    inner = request.get("task") or request.get("label") or request
    return f"{request['do']} {inner.get('step', '')}".removesuffix(
        "train" * ("step" in inner)
    ).strip(), inner.get("round")


def inject_faults(faults):
    """For every site in this process, by round, as in {2: "nan", 3: "stall"}."""
    answer = Site.answer

    def faulty(site, request):
        fault = faults.get(round_of(request))
        if fault == "stall":
            print(f"Stalled in round {round_of(request)}.", file=sys.stderr, flush=True)
            while not Path(f"go-{round_of(request)}").exists():
                time.sleep(0.05)
        elif fault == "raise":
            raise OSError("/home/someone/private.png is gone")
        elif fault:
            return spoilt(answer(site, request), fault)
        return answer(site, request)

    Site.answer = faulty
