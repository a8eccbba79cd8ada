"""Turning a round's updates into the next state."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count

import torch

from muskox.core import ClientResult, State, Tensors, Update, learnt, prefixed, size, under
from muskox.errors import MuskoxError, some
from muskox.methods.functions import checked_tensors
from muskox.plugins import Server, ServerRule
from muskox.training.client.trainer import EXAMPLES, LOCAL
from muskox.training.codecs import sums
from muskox.training.job import Job

_RULE, _VELOCITY, _AVERAGE = "rule", "velocity", "average"  # among the server's tensors
DIVERGED = "Training diverged"
SPENT = "\0epsilon"  # among a client's statistics, whose own names are printable


@dataclass(frozen=True)
class RoundResult:
    state: State
    stats: dict[str, float]
    by_client: dict[int, dict[str, float]]
    bytes_up: int


@dataclass(frozen=True)
class Summed:
    """A round's updates, where only their sum is known."""

    term: sums.Term | None  # None where it could not be read, so the weights stay
    by_client: dict[int, dict[str, float]]
    bytes_up: int


def needs_single_updates(rule: ServerRule) -> bool:
    return type(rule).combine is not ServerRule.combine


def step(job: Job, state: State, results: Iterable[ClientResult] | Summed) -> RoundResult:
    rule, options, last = job.methods.rule, job.settings.server, job.sent(state.weights)
    clients, by_client, total = dict(state.clients), {}, sums.Sum()
    single, sizes = needs_single_updates(rule), []
    if isinstance(results, Summed):
        if results.term is None:
            same = replace(state, round=state.round + 1)
            return RoundResult(same, {"attacked": 0.0}, results.by_client, results.bytes_up)
        by_client, sizes = results.by_client, [results.bytes_up]
        total, results = sums.Sum([results.term]), ()

    def received() -> Iterator[Update]:
        for result in results:
            update = result.update
            _refuse_divergence(update, state)
            by_client[update.client] = {k: v.item() for k, v in update.stats.items()}
            if result.spent is not None:
                by_client[update.client][SPENT] = result.spent
            if result.kept or update.client in clients:
                clients[update.client] = result.kept
            sizes.append(size(update.weights, update.stats, update.sums))
            with job.seeded("encode", state.round, update.client):
                term = sums.encode(job, update)
            total.add(replace(term, weights={}) if single else term)
            yield replace(update, weights=_as_floats(update.weights)) if single else update

    server = Server(
        round=state.round + 1,
        weights={name: value.clone() for name, value in _as_floats(last).items()},
        learnt=learnt(last),
        kept=under(_RULE, state.server),
        settings=job.visible_settings,
    )
    updates = received()
    combined = _combined(job, updates, server) if single else {}
    deque(updates, maxlen=0)
    totals = total.decode()
    if not single:
        with job.seeded("decode", state.round):
            combined = rule.decode(totals.mean, totals.of_rule, server)
    combined = _checked_weights(job, combined, last)
    kept = _add_momentum(combined, state, server.learnt, options.momentum)
    weights = dict(state.weights)
    for name, old in last.items():
        new = combined.pop(name)
        weights[name] = (new if old.is_floating_point() else new.round_()).to(old.dtype)
    _refuse_unless_finite(job, weights, state)
    kept |= _averaged(state, job.sent(weights), options.average)
    kept |= prefixed(_RULE, checked_tensors(server.kept, "server.kept"))
    with job.seeded("merge", state.round):
        shared = job.methods.objective.merge(dict(state.shared), totals.of_objective)
    after = State(
        server.round, weights, checked_tensors(shared, "What `merge` returns"), kept, clients
    )
    return RoundResult(after, totals.stats, by_client, sum(sizes))


def _combined(job: Job, updates: Iterator[Update], server: Server) -> Tensors:
    """Clients that are still training may need the global generators while an update is awaited."""
    with ExitStack() as borrowed:

        def arriving() -> Iterator[Update]:
            for position in count(1):
                borrowed.close()
                update = next(updates, None)
                borrowed.enter_context(job.seeded("combine", server.round, position))
                if update is None:
                    return
                yield update

        rule = job.methods.rule
        borrowed.enter_context(job.seeded("combine", server.round))
        return rule.combine(arriving() if rule.one_pass else [*arriving()], server)


def delivered(state: State) -> Tensors:
    """The weights that are scored and saved as the model.

    Those that clients keep are the mean over the clients on this machine: at a site, its own.
    """
    weights = state.weights | under(_AVERAGE, state.server)
    keepers = [kept for _, kept in sorted(state.clients.items()) if EXAMPLES in kept]
    examples = sum(int(kept[EXAMPLES]) for kept in keepers)
    for name in under(LOCAL, keepers[0]) if keepers else ():
        total = sum(kept[f"{LOCAL}/{name}"].double() * int(kept[EXAMPLES]) for kept in keepers)
        weights[name] = torch.as_tensor(total / examples).to(weights[name])
    return weights


def _as_floats(weights: Tensors) -> Tensors:
    """A rule need not know that BatchNorm counts its batches in integers."""
    return {k: v if v.is_floating_point() else v.double() for k, v in weights.items()}


def _checked_weights(job: Job, combined: object, last: Tensors) -> Tensors:
    rule = f"The server rule {job.settings.server.aggregator}"
    found = checked_tensors(combined, f"{rule}'s result")
    if wrong := [k for k, v in last.items() if k not in found or found[k].shape != v.shape]:
        raise MuskoxError(
            f"{rule} must return every tensor of server.weights, in its shape. It does not for "
            f"{some(wrong, 3)}."
        )
    return {name: found[name].to(value.device, torch.float64) for name, value in last.items()}


def _add_momentum(combined: Tensors, state: State, names: list[str], momentum: float) -> Tensors:
    """FedAvgM (Hsu et al., 2019), in place. It gives the move, to keep for the next round."""
    before, moves = under(_VELOCITY, state.server), {}
    for name in names if momentum else ():
        change = (combined[name] - state.weights[name]).nan_to_num_()
        carried = momentum * before.get(name, change.new_zeros(()))
        combined[name] = combined[name] + carried
        moves[name] = (change + carried).float()
    return prefixed(_VELOCITY, moves)


def _averaged(state: State, weights: Tensors, decay: float) -> Tensors:
    """It is the plain mean until there are enough rounds, so the first weights leave no trace."""
    share, before = max(1 - decay, 1 / (state.round + 1)), under(_AVERAGE, state.server)
    average = {
        name: torch.where(new.isfinite(), before.get(name, new).lerp(new, share), new)
        for name, new in weights.items()
        if decay and new.is_floating_point()
    }
    return prefixed(_AVERAGE, average)


def _is_finite(values: Tensors, state: State) -> bool:
    names = [name for name, value in values.items() if value.is_floating_point()]
    finite = torch.stack([values[name].sum() for name in names]).isfinite().tolist()
    # A model may hold a constant mask of infinities.
    return all(
        fine or (name in state.weights and values[name].equal(state.weights[name]))
        for name, fine in zip(names, finite, strict=True)
    )


def _refuse_divergence(update: Update, state: State) -> None:
    values = update.weights | prefixed("stats", update.stats) | prefixed("sums", update.sums)
    if not _is_finite(values, state):
        raise diverged(state, f": client {update.client}'s loss or weights are no longer finite")


def _refuse_unless_finite(job: Job, weights: Tensors, state: State) -> None:
    if not _is_finite(weights, state):
        rule = job.settings.server.aggregator
        raise diverged(state, f": the server rule {rule} gave weights that are not finite")


def diverged(state: State, how: str) -> MuskoxError:
    kept = f" The checkpoint of round {state.round} is kept." if state.round else ""
    return MuskoxError(
        f"{DIVERGED} in round {state.round + 1}{how}.{kept} Lower training.lr or set "
        "training.clip, in a new run."
    )
