"""A sweep's axes and their values, as a paper would word them."""

from collections.abc import Sequence

from muskox.config import keys

_OF_SETTINGS = {
    "data.source": "Data",
    "data.dirichlet": "Dirichlet concentration",
    "data.share": "Share of the data",
    "objective.name": "Method",
    "server.aggregator": "Server rule",
    "training.lr": "Learning rate",
    "attack.name": "Training attack",
    "attack.eps": "Training eps",
    "evaluation.eps": "Scored eps",
    "model.name": "Model",
    "schedule.sampled": "Clients in a round",
    "schedule.n_a": "Adversarial clients",
    "schedule.abr": "Share attacked",
    "hostile.kind": "Hostility",
}
_PLAIN = {"true", "false", "none", "all", "auto"}


def name_axis(name: str) -> str:
    """A name that the user chose stays as it is."""
    if name not in keys.fields() and not (keys.is_option(name) or keys.is_short_option(name)):
        return name
    spelt = name.replace(".options.", " ").replace(".", " ").replace("_", " ").capitalize()
    return _OF_SETTINGS.get(name, spelt)


def name_values(axes: Sequence[str], labels: Sequence[str]) -> str:
    """A bare number or a yes or no says nothing without its axis."""
    return ", ".join(
        f"{name_axis(axis)} {label}" if label[:1].isdigit() or label in _PLAIN else label
        for axis, label in zip(axes, labels, strict=True)
    )
