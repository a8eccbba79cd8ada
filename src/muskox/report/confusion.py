"""A confusion matrix for the page: whole while it is small, and else its largest cells."""

from muskox.store.evaluations import Confused, Figures

_MOST_CLASSES, _MOST_MISTAKES = 12, 12


def build_matrix(figures: Figures, classes: list[str]) -> dict[str, dict[str, int]] | None:
    """By the true class, and then by the answer."""
    counts = {(cell.true, cell.given): cell.images for cell in figures.confusion}
    named = {name for pair in counts for name in pair}
    if len(named) > _MOST_CLASSES:
        return None
    columns = [name for name in classes if name in named]
    return {r.name: {c: counts.get((r.name, c), 0) for c in columns} for r in figures.classes}


def list_mistakes(figures: Figures) -> list[Confused]:
    wrong = (cell for cell in figures.confusion if cell.true != cell.given)
    return sorted(wrong, key=lambda cell: -cell.images)[:_MOST_MISTAKES]
