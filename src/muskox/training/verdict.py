"""Whether a finished model is fit to be delivered."""

from muskox.config.values import show_radius
from muskox.errors import MuskoxError, some
from muskox.evaluation.runs.scorer import choose_threat
from muskox.events import warn
from muskox.state import ADVISER_SCORE, strip_prefix
from muskox.store.records import Summary
from muskox.training.measurements import eps_check
from muskox.training.measurements.adviser import find_accuracy
from muskox.training.run import TrainingRun
from muskox.training.setup.auto import ENOUGH_ROUNDS

_LEAST_GAIN = 0.1  # of the adviser's lead over chance
_FEWEST_OF_CLASS, _GIVEN_UP = 8, 0.1  # images; and a share of the mean sensitivity


def refuse_useless(run: TrainingRun, summary: Summary) -> None:
    """It is refused only where the adviser has shown that the classes can be told apart."""
    if not (found := summary.evaluation) or run.settings.rounds < ENOUGH_ROUNDS:
        return
    figures, score = found.clean_figures, strip_prefix(ADVISER_SCORE, run.state.pooled)
    chance, lead = eps_check.measure_lead(score) if score else (0, 0)
    least = _GIVEN_UP * figures.balanced if figures else 0
    rows = [row for row in figures.classes if row.images >= _FEWEST_OF_CLASS] if figures else []
    lost = [row.name for row in rows if row.sensitivity < least]
    eps = show_radius(choose_threat(run.record.scored_settings).eps)
    advice = (
        f"A change of {eps} may erase what tells these classes apart. Set a smaller attack.eps"
        f"{', or leave it out' * (not run.settings.attack.lower)}, and train again. The figures "
        f"are in {run.folder.report}."
    )
    is_at_chance = figures and figures.balanced - chance < _LEAST_GAIN * lead
    if lead and (found.is_collapsed or is_at_chance):
        raise MuskoxError(
            f"The model has collapsed, and is of no use: it gets {found.clean:.1%} right, and its "
            f"adviser gets {find_accuracy(score):.1%}. {advice}"
        )
    places = [run.record.classes.index(name) for name in lost]
    if lead and any(2 * score["right"][place] > score["images"][place] for place in places):
        raise MuskoxError(f"The model has given up {some(lost)}, which its adviser finds. {advice}")
    if lost and not found.is_collapsed:
        warn(f"The model has given up {some(lost)}. {advice}")
