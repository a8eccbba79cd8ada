"""The names under which an objective may log its statistics."""

from collections.abc import Collection

from muskox.errors import MuskoxError

MOST_STATS, LONGEST_NAME = 64, 100
_STEP_FIELDS = frozenset({"loss", "attacked"})
# The other fields of a line of metrics.jsonl.
_ROUND_FIELDS = frozenset(
    {"by_site", "clean", "clients", "examples", "left_out", "lr", "on", "pgd", "round", "seconds"}
    | {"bytes_down", "bytes_up", "void"}
)


def check_names(names: Collection[str]) -> None:
    if taken := (_STEP_FIELDS | _ROUND_FIELDS).intersection(names):
        raise MuskoxError(f"muskox logs a '{min(taken)}' of its own. Rename that statistic.")
    if not is_allowed([*names, *_STEP_FIELDS, "proximal"]):
        raise MuskoxError(
            f"An objective may return {MOST_STATS - 3} statistics, with printable names of up to "
            f"{LONGEST_NAME} characters."
        )


def is_allowed(names: Collection[str]) -> bool:
    """Whether an update may have these statistics. Under differential privacy it has no loss."""
    return (
        "attacked" in names
        and _ROUND_FIELDS.isdisjoint(names)
        and len(names) <= MOST_STATS
        and all(len(name) <= LONGEST_NAME and name.isprintable() for name in names)
    )
