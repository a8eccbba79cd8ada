"""Building a run, new or stored, up to its first round."""

import copy
import secrets
from dataclasses import dataclass, replace

import torch
from torch import nn

from muskox import extras, machine
from muskox.config.recipes import Recipe
from muskox.errors import MuskoxError
from muskox.evaluation.runs import scorer as scores
from muskox.evaluation.runs.held_out import Seen
from muskox.events import warn
from muskox.methods import registry
from muskox.methods.registry import OwnLoss
from muskox.privacy.accountant import Accountant
from muskox.state import State, Tensors
from muskox.store import tensor_files
from muskox.store.records import RunRecord
from muskox.store.run_folder import RunFolder
from muskox.training.client import privacy_checks
from muskox.training.job import Job
from muskox.training.measurements import eps_check
from muskox.training.setup import (
    auto,
    checks,
    initial_model,
    object_hash,
    resume,
    stored_state,
    warm_start,
)
from muskox.training.setup.run_data import DataLayout, DataProvider, SimulatedData


@dataclass(frozen=True)
class UserObjects:
    """What was passed as an object, in Python."""

    model: nn.Module | None = None
    loss: OwnLoss | None = None
    same_code: bool = False  # the user's word that a stored run had this code

    @property
    def names(self) -> dict[str, str]:
        given = {"model": self.model, "objective": self.loss}
        return {
            kind: registry.name_object(each) for kind, each in given.items() if each is not None
        }


NO_OBJECTS = UserObjects()


class PreparedRun:
    def __init__(
        self,
        folder: RunFolder,
        recipe: Recipe,
        provider: DataProvider,
        own: UserObjects = NO_OBJECTS,
        *,
        follows: bool = False,
        accounts: Accountant | None = None,
    ) -> None:
        """Builds the run. Nothing is written, so a refusal loses nothing.

        For a stored run, `recipe` comes from `resume.restore_recipe`. A run that `follows` gets its
        settings, its weights and its rounds from another, as a site's does.
        """
        self.folder, self._recipe, self._follows, given = folder, recipe, follows, recipe.settings
        # Training overwrites the module's weights, and a site that trains alone needs the first.
        self.own = replace(own, model=copy.deepcopy(own.model)) if given.evaluation.alone else own
        self.accounts = accounts or Accountant(folder.path / "budget.json")
        device, stored = machine.device(given.device), folder.record()
        earlier = None if follows else stored
        saved = stored_state.load_state(folder, given.rounds) if earlier else None
        start = None if saved else warm_start.read(given.model.start)
        has_gpu = device.type != "cpu" and isinstance(provider, SimulatedData)
        layout = self._layout(provider, earlier, start, has_gpu=has_gpu)
        data = provider.provide(layout).without(Seen(**folder.seen()))
        self.run_data = data = data.with_owners() if given.evaluation.alone else data
        device = device if data.shards else torch.device("cpu")
        self.settings = settings = auto.from_counts(layout.settings, data.count, device)
        methods = registry.build_methods(settings, own.loss)
        self.record = self._record(methods.label, earlier)
        if stored:
            resume.refuse_other_inputs(folder, stored, self.record, same_code=own.same_code)
        is_new = not (follows or saved)
        model, adviser, fetched = initial_model.build(
            folder, settings, data.classes, own.model, start, is_new=is_new, follows=follows
        )
        fetched = ((earlier and earlier.pretrained) or {}) | fetched
        self.record = self.record.changed(pretrained=fetched or None)
        adviser, validation = adviser and adviser.to(device), data.deal_validation()
        self.job = Job(settings, model, methods, data.on(device), device, validation, adviser)
        privacy_checks.check_gradients(self.job)
        self.state = self.job.place(
            self._resumed(earlier, saved)
            if earlier and saved
            else eps_check.start(self.job, self.job.first_state())
        )

    def _layout(
        self,
        provider: DataProvider,
        earlier: RunRecord | None,
        start: warm_start.Start | None,
        *,
        has_gpu: bool,
    ) -> DataLayout:
        given = self._recipe.settings
        methods = registry.build_methods(given, self.own.loss)
        scores.check(given)
        privacy_checks.check_methods(given, methods)
        if given.report.tensorboard:
            extras.require("tensorboard")
        if earlier or self._follows:
            settings = checks.enforce(given, methods)
            kept = earlier.classes if earlier and given.model.start != "none" else []
        else:
            survey = provider.survey()
            if isinstance(given.data.window, list) and not survey.window:
                warn("data.window is for pictures of over 8 bits, and these have none.")
            settings = auto.from_survey(self._recipe, methods, survey, start, has_gpu=has_gpu)
            kept = start.card.classes if start and start.card else []
        layout = DataLayout(settings, [*kept])
        checks.check(settings, layout.clients)
        return layout

    def _record(self, label: str, earlier: RunRecord | None) -> RunRecord:
        own, recipe, data = self.own, self._recipe, self.run_data
        first = None if own.model is None else tensor_files.hash_weights(own.model.state_dict())
        return RunRecord(
            settings=self.settings,
            preset=earlier.preset if earlier else recipe.preset or resume.NO_PRESET,
            typed=resume.list_typed(recipe, earlier),
            method=label,
            own=own.names,
            own_code=object_hash.hash_objects(own.model, own.loss) if own.names else None,
            code=resume.hash_plugins(self.settings),
            classes=data.classes,
            data=data.record,
            first_weights=first,
            start_weights=resume.hash_start(self.settings.model.start),
            federation=data.federation,
            lowered=earlier.lowered if earlier else None,
            private=earlier.private if earlier else self._name_private_state(),
            read_by_first_release=earlier.read_by_first_release if earlier else None,
        )

    def _name_private_state(self) -> str | None:
        if not (self.settings.privacy.adds_noise and self.run_data.shards):
            return None
        return stored.private if (stored := self.folder.record()) else secrets.token_hex(16)

    def _resumed(self, earlier: RunRecord, saved: State) -> State:
        is_first = earlier.first_weights == self.record.first_weights
        self.record = self.record.changed(
            schedule_changes=resume.schedule_changes(earlier, saved.round, self.settings.rounds),
            first_weights=earlier.first_weights,
            start_weights=earlier.start_weights,
        )
        # A finished model holds the frozen weights too, as the first release's checkpoints did.
        every = saved.weights
        if not self.job.frozen <= every.keys():
            every = self.folder.frozen() | every
        if _list_shapes(every) != _list_shapes(self.job.model.state_dict()):
            raise MuskoxError(
                f"{self.folder.path} holds a different run: its model has other layers, or a file "
                "of its weights is gone. Nothing was changed. Give another out."
            )
        self.job.model.load_state_dict({k: every[k] for k in self.job.frozen}, strict=False)
        if not is_first:  # a script may draw new weights each time that it runs
            warn(
                "This run began from other weights than your module now has, and carries on from "
                "its own. To train from these, give another out."
            )
        saved = eps_check.restore(saved, earlier.lowered)
        return replace(saved, weights=self.job.select_trained(every))


def _list_shapes(weights: Tensors) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}
