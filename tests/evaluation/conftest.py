import pyautoattack
import pytest


@pytest.fixture(scope="module")
def short_autoattack():
    """A few steps find a linear model's worst case. test_autoattack.py runs the full budgets."""

    class Short(pyautoattack.AutoAttack):
        def __init__(self, *given, **named):
            super().__init__(*given, **named)
            self.apgd.n_iter = self.apgd_targeted.n_iter = self.fab.n_iter = 10
            self.square.n_queries = 100

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyautoattack, "AutoAttack", Short)
        yield
