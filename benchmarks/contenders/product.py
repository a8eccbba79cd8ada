"""muskox, through its public interface. It saves a checkpoint before each `on_round`."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import muskox
from benchmarks.work import Tensors, Work


def train(work: Work, on_round: Callable[[], None]) -> Tensors:
    with tempfile.TemporaryDirectory(dir=Path(work.weights_file).parent) as folder:
        run = muskox.train(
            work.recipe,
            data=work.data,
            out=Path(folder) / "run",
            settings=work.settings,
            on_round=lambda _: on_round(),
            progress=False,
        )
        return muskox.load_model(run).network.state_dict()
