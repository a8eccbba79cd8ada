"""`report.tensorboard`: a copy of `metrics.jsonl` that TensorBoard can show."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from muskox import files
from muskox.store.records import RoundRecord
from muskox.store.run_folder import RunFolder


@contextmanager
def open_writer(folder: RunFolder, *, is_on: bool) -> Iterator[Callable[[RoundRecord], None]]:
    """It is written anew from the saved rounds, so a resumed run shows each round once."""
    if not is_on:
        yield lambda line: None
        return
    from torch.utils.tensorboard import SummaryWriter

    with files.writing(path := folder.path / "tensorboard"):
        for earlier in path.glob("events.out.tfevents.*.muskox"):
            earlier.unlink()
        writer = SummaryWriter(str(path), filename_suffix=".muskox")

    def add(*lines: RoundRecord) -> None:
        for line in lines:
            for name, value in line.plain().items():
                if isinstance(value, int | float) and name != "round":
                    writer.add_scalar(name, value, line.round)
        writer.flush()

    with writer:
        add(*folder.metrics())
        yield add
