import pytest

from muskox.report.headline import choose
from tests.support.common import resolved
from tests.support.report_runs import EPS, evaluation, unmeasured

SETTINGS = resolved({"attack.eps": EPS})
OWN, UNMEASURED = evaluation(0.4, samples=200), unmeasured()


@pytest.mark.parametrize(
    ("rival", "wins"),
    [
        (evaluation(0.9, suite="standard", samples=10), False),
        (evaluation(0.1, suite="standard", samples=199), False),
        (evaluation(0.41, suite="standard", samples=500), False),
        (evaluation(0.39, suite="standard"), True),
        (evaluation(0.4, suite="standard"), True),
        (evaluation(0.2, suite="custom", attacks={"Square": 0.2}), True),
        (evaluation(0.4, suite="custom", attacks={"FGSM": 0.4}), False),
        (evaluation(0.1, eps=0.1), False),
        (UNMEASURED, False),
    ],
)
def test_the_lowest_figure_on_at_least_the_runs_images_leads(rival, wins):
    assert choose(OWN, [OWN, rival], SETTINGS) == (rival if wins else OWN)


def test_a_run_without_a_figure_starts_from_its_strongest_evaluation():
    weak = evaluation(0.6, suite="custom", attacks={"FGSM": 0.6}, samples=500)
    lower = evaluation(0.3, suite="custom", attacks={"Square": 0.3})
    assert choose(UNMEASURED, [UNMEASURED], SETTINGS) == UNMEASURED
    assert choose(UNMEASURED, [UNMEASURED, weak, OWN], SETTINGS) == OWN
    assert choose(UNMEASURED, [UNMEASURED, weak, OWN, lower], SETTINGS) == lower
