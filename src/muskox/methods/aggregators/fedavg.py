"""FedAvg (McMahan et al., 2017): the mean of the clients' weights, by their numbers of images."""

from muskox.plugins import ServerRule


class FedAvg(ServerRule):
    """The base class in `plugins.py` is this rule already."""

    label = ""  # reports name only the other rules
