"""The contenders on the same work, and the table that compares them."""

import sys
from dataclasses import dataclass
from statistics import median

from benchmarks import arithmetic, markdown
from benchmarks.launching import Contender, Measurement, measure
from benchmarks.work import Work

_HEADER = (
    "Work",
    "Contender",
    "Seconds a round",
    "Warm-up seconds",
    "Peak RSS, MiB",
    "Peak GPU, MiB",
    "GFLOP/s",
    "Speed against the faster other (min to max)",
)


@dataclass(frozen=True)
class Entry:
    contender: Contender
    repeats: list[Measurement]

    def times(self) -> list[float]:
        """The median round of each repeat."""
        return [median(repeat.round_seconds) for repeat in self.repeats]

    def seconds(self) -> float:
        return median(self.times())


@dataclass(frozen=True)
class Race:
    """One without entries was not measured."""

    title: str
    entries: list[Entry]
    round_flops: float = 0
    work: Work | None = None


def run(
    title: str, contenders: list[Contender], work: Work, warm_up: Work | None, repeats: int
) -> Race:
    entries = [Entry(contender, []) for contender in contenders]
    for repeat in range(repeats):
        # Back and forth, so that a steady drift of the machine favours nobody.
        for entry in reversed(entries) if repeat % 2 else entries:
            entry.repeats.append(measure(entry.contender, work, warm_up))
            print(
                f"{title}, repeat {repeat + 1} of {repeats}: {entry.contender.name}, "
                f"{entry.times()[-1]:.3f} s a round",
                file=sys.stderr,
            )
    return Race(title, entries, arithmetic.round_flops(work), work)


def table(races: list[Race]) -> str:
    rows = []
    for race in races:
        rows += [_row(race, entry) for entry in race.entries] or [[race.title, "not measured"]]
    return markdown.table(_HEADER, rows)


def _row(race: Race, entry: Entry) -> list[str]:
    gpu_bytes = [repeat.gpu_bytes for repeat in entry.repeats if repeat.gpu_bytes is not None]
    return [
        race.title,
        entry.contender.name,
        f"{entry.seconds():.3f}",
        f"{median(repeat.warm_up_seconds for repeat in entry.repeats):.1f}",
        markdown.mebibytes(max(repeat.rss_bytes for repeat in entry.repeats)),
        markdown.mebibytes(max(gpu_bytes, default=None)),
        f"{race.round_flops / entry.seconds() / 1e9:,.0f}",
        _speed(race, entry) if entry.contender.is_muskox else "",
    ]


def _speed(race: Race, entry: Entry) -> str:
    """Against the fastest of the peers, and against the fastest of the loops that we tuned."""
    others, found = [e for e in race.entries if not e.contender.is_muskox], []
    for is_tuned in (False, True):
        if kind := [e for e in others if (e.contender.module == "tuned_loop") == is_tuned]:
            rival = min(kind, key=Entry.seconds)
            ratios = [a / b for a, b in zip(rival.times(), entry.times(), strict=True)]
            spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
            found.append(f"{median(ratios):.2f}x {spread}, {rival.contender.name}")
    return "; ".join(found)
