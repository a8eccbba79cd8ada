"""How far a stored run has come, even where its checkpoint is damaged or gone."""

from muskox.errors import MuskoxError
from muskox.events import note, warn
from muskox.state import State
from muskox.store.run_folder import RunFolder
from muskox.store.tensor_files import DamagedError


def load_state(folder: RunFolder, rounds: int) -> State | None:
    """A finished model stands in for its checkpoint, but no round can follow from it."""
    damage = None
    try:
        if state := folder.checkpoint():
            return state
    except DamagedError as error:
        damage = error.fault
    if folder.has_model:
        weights, card = folder.model()
        if card.rounds < rounds:
            raise MuskoxError(
                f"{damage or f'The checkpoint in {folder.path} is gone.'} The model of round "
                f"{card.rounds:,} is intact. To go on from it, set model.start={folder.path} with "
                f"another --out. To keep it as it is, set rounds={card.rounds}."
            )
        if damage:
            warn(f"{damage} The finished model is intact, but this run can take no more rounds.")
        return State(card.rounds, weights, {})
    if damage:
        raise MuskoxError(
            f"{damage} Restore it from a copy, or delete it to train again from round 1."
        )
    if len(folder.metrics()) > 1:
        note(f"The checkpoint in {folder.path} is gone, so training starts again from round 1.")
    return None
