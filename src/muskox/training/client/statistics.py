"""The names under which an objective may log its statistics."""

from collections.abc import Collection

from muskox.errors import MuskoxError

MOST_STATS, LONGEST_NAME = 64, 100
_OF_EVERY_STEP = frozenset({"loss", "attacked"})
# The other fields of a line of metrics.jsonl.
_OF_THE_ROUND = frozenset(
    {"by_site", "clean", "clients", "examples", "left_out", "lr", "on", "pgd", "round", "seconds"}
    | {"bytes_down", "bytes_up"}
)


def refuse_taken(names: Collection[str]) -> None:
    if taken := (_OF_EVERY_STEP | _OF_THE_ROUND).intersection(names):
        raise MuskoxError(f"muskox logs a '{min(taken)}' of its own. Rename that statistic.")
    if not is_allowed([*names, *_OF_EVERY_STEP, "proximal"]):
        raise MuskoxError(
            f"An objective may return {MOST_STATS - 3} statistics, with printable names of up to "
            f"{LONGEST_NAME} characters."
        )


def is_allowed(names: Collection[str]) -> bool:
    """For all the statistics of an update. A private one has no loss."""
    return (
        "attacked" in names
        and _OF_THE_ROUND.isdisjoint(names)
        and len(names) <= MOST_STATS
        and all(len(name) <= LONGEST_NAME and name.isprintable() for name in names)
    )
