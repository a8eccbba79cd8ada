"""A confusion matrix for the page: whole while it is small, and else its largest cells."""

from dataclasses import dataclass

from muskox.store.evaluations import Confused, Figures

_MOST_CLASSES, _MOST_MISTAKES = 12, 12


@dataclass(frozen=True)
class Matrix:
    columns: list[str]
    rows: dict[str, list[int]]


def build_matrix(figures: Figures, classes: list[str]) -> Matrix | None:
    counts = {(cell.true, cell.given): cell.images for cell in figures.confusion}
    named = {name for pair in counts for name in pair}
    if len(named) > _MOST_CLASSES:
        return None
    columns = [name for name in classes if name in named]
    rows = {r.name: [counts.get((r.name, name), 0) for name in columns] for r in figures.classes}
    return Matrix(columns, rows)


def list_mistakes(figures: Figures) -> list[Confused]:
    wrong = (cell for cell in figures.confusion if cell.true != cell.given)
    return sorted(wrong, key=lambda cell: -cell.images)[:_MOST_MISTAKES]
