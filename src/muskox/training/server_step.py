"""The server's step: it sums the clients' changes, and its rule gives the next state."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain as join
from itertools import count

import torch

from muskox.errors import MuskoxError, some
from muskox.methods import schedules
from muskox.methods.checks import check_tensors
from muskox.plugins import Server
from muskox.state import (
    ClientResult,
    State,
    Tensors,
    Update,
    add_prefix,
    list_learnt,
    size,
    strip_prefix,
)
from muskox.training import measurements, muon
from muskox.training.client.trainer import EXAMPLES, LOCAL
from muskox.training.codecs import clip, steps
from muskox.training.codecs.chain import Chain
from muskox.training.codecs.change import MEASURED, OBJECTIVE, RULE, Change, Scales, Sum, VoidError
from muskox.training.job import Job
from muskox.training.measurements import class_floor, eps_check

_RULE, _VELOCITY, _AVERAGE = "rule", "velocity", "average"  # among the server's tensors
DIVERGED = "Training diverged"
EPSILON = "\0epsilon"  # among a client's statistics, whose own names are printable


@dataclass(frozen=True)
class RoundResult:
    state: State
    stats: dict[str, float]  # means over all the clients' images
    by_client: dict[int, dict[str, float]]
    bytes_up: int
    void: str | None = None  # why no weight has changed
    excess: dict[int, float] = field(default_factory=dict)  # readable changes, over the bound
    steps: Tensors = field(default_factory=dict)  # that lead to the new weights, if compressed


def step(job: Job, state: State, results: Iterable[ClientResult]) -> RoundResult:
    """For simulated clients, whose end of the chain runs here too."""
    scales = Scales(most_examples=clip.limit_examples(job, [*map(len, job.shards)]))
    if job.compresses_changes:
        results = iter(results)
        sizes = [len(job.shard(task)) for task in schedules.plan(job.settings, state.round + 1)]
        scales = Chain(job, state, scales).plan((first := next(results)).update, sizes)
        results = join([first], results)
    chain, kept = Chain(job, state, scales), dict(state.clients)

    def send(result: ClientResult) -> Change:
        _refuse_divergence(result.update, state)
        if result.kept or result.update.client in kept:
            kept[result.update.client] = result.kept
        return chain.encode(result.update)

    done = aggregate(job, state, chain, map(send, results))
    return done if done.void else replace(done, state=replace(done.state, clients=kept))


def skip(state: State, cause: str) -> RoundResult:
    return RoundResult(replace(state, round=state.round + 1), {"attacked": 0.0}, {}, 0, cause)


def aggregate(job: Job, state: State, chain: Chain, changes: Iterable[Change]) -> RoundResult:
    """`changes` are as the clients encoded them, or their masked sum."""
    rule, options, last = job.methods.rule, job.settings.server, chain.start
    by_client, sizes = {}, []

    def receive(change: Change) -> Change:
        by_client[change.client] = {name: value.item() for name, value in change.stats.items()}
        sizes.append(size(change.end, change.stats, change.sums))
        return change

    server = Server(
        round=state.round + 1,
        weights={name: value.clone() for name, value in _as_floats(last).items()},
        learnt=list_learnt(last),
        kept=strip_prefix(_RULE, state.server),
        settings=job.visible_settings,
    )
    if job.methods.needs_single_updates:
        combined, total = _combine(job, map(receive, changes), server)
    else:
        try:
            total = chain.decode(Sum(map(receive, changes)).finish())
        except VoidError as error:  # the next round has a bound, even if this one had none
            bound = chain.clip.learnt if chain.clip else {}
            return skip(replace(state, pooled=state.pooled | bound), str(error))
        with job.fork_rng("decode", state.round):
            combined = rule.decode(total.end, strip_prefix(RULE, total.sums), server)
    combined = _check_weights(job, combined, last)
    kept = muon.step(job, state, combined) if job.settings.training.optimizer == "muon" else {}
    kept |= _add_momentum(combined, state, server.learnt, options.momentum)
    weights = dict(state.weights)
    for name, old in last.items():
        new = combined.pop(name)
        weights[name] = (new if old.is_floating_point() else new.round_()).to(old.dtype)
    if not _is_finite(weights, state):
        cause = f": the server rule {options.aggregator} gave weights that are not finite"
        raise divergence_error(state, cause)
    moves = steps.encode(job, state, weights)
    weights |= {name: steps.apply(last[name], step) for name, step in moves.items()}
    kept |= _update_average(state, job.select_sent(weights), options.average)
    kept |= add_prefix(_RULE, check_tensors(server.kept, "server.kept"))
    with job.fork_rng("merge", state.round):
        sums = strip_prefix(OBJECTIVE, total.sums)
        shared = job.methods.objective.merge(dict(state.shared), sums)
    shared = check_tensors(shared, "What `merge` returns")
    stats = {name: value.item() for name, value in sorted(total.stats.items())}
    pooled = measurements.conclude(job, state, strip_prefix(MEASURED, total.sums))
    bound, excess = (chain.clip.learnt, chain.clip.excess) if chain.clip else ({}, {})
    after = State(server.round, weights, shared, kept, state.clients, pooled | total.pooled | bound)
    after = eps_check.keep_or_go_back(job, state, class_floor.apply(job, after))
    return RoundResult(after, stats, by_client, sum(sizes), excess=excess, steps=moves)


def _combine(job: Job, changes: Iterator[Change], server: Server) -> tuple[Tensors, Change]:
    """The weights that a rule makes of single updates, and the sum of all else that they hold."""
    rule, total = job.methods.rule, Sum()
    with ExitStack() as seeded:

        def updates() -> Iterator[Update]:
            for position in count(1):
                seeded.close()  # clients that are still training may need the global generators
                change = next(changes, None)
                seeded.enter_context(job.fork_rng("combine", server.round, position))
                if change is None:
                    return
                total.add(replace(change, end={}))
                yield replace(change.as_update(), weights=_as_floats(change.end))

        seeded.enter_context(job.fork_rng("combine", server.round))
        arriving = updates()
        combined = rule.combine(arriving if rule.one_pass else [*arriving], server)
        deque(arriving, maxlen=0)  # the rule need not read them all
    return combined, total.finish()


def model_weights(state: State) -> Tensors:
    """The weights that are scored and saved as the model.

    Those that clients keep are the mean over the clients on this machine: at a site, its own.
    """
    weights = state.weights | strip_prefix(_AVERAGE, state.server)
    keepers = [kept for _, kept in sorted(state.clients.items()) if EXAMPLES in kept]
    examples = sum(int(kept[EXAMPLES]) for kept in keepers)
    for name in strip_prefix(LOCAL, keepers[0]) if keepers else ():
        total = sum(kept[f"{LOCAL}/{name}"].double() * int(kept[EXAMPLES]) for kept in keepers)
        weights[name] = torch.as_tensor(total / examples).to(weights[name])
    return weights


def _as_floats(weights: Tensors) -> Tensors:
    """A rule need not know that BatchNorm counts its batches in integers."""
    return {k: v if v.is_floating_point() else v.double() for k, v in weights.items()}


def _check_weights(job: Job, combined: object, last: Tensors) -> Tensors:
    rule = f"The server rule {job.settings.server.aggregator}"
    found = check_tensors(combined, f"{rule}'s result")
    if wrong := [k for k, v in last.items() if k not in found or found[k].shape != v.shape]:
        raise MuskoxError(
            f"{rule} must return every tensor of server.weights, in its shape. It does not for "
            f"{some(wrong, 3)}."
        )
    return {name: found[name].to(value.device, torch.float64) for name, value in last.items()}


def _add_momentum(combined: Tensors, state: State, names: list[str], momentum: float) -> Tensors:
    """FedAvgM (Hsu et al., 2019), in place. It gives the move, to keep for the next round."""
    before, moves = strip_prefix(_VELOCITY, state.server), {}
    for name in names if momentum else ():
        change = (combined[name] - state.weights[name]).nan_to_num_()
        carried = momentum * before.get(name, change.new_zeros(()))
        combined[name] = combined[name] + carried
        moves[name] = (change + carried).float()
    return add_prefix(_VELOCITY, moves)


def _update_average(state: State, weights: Tensors, decay: float) -> Tensors:
    """It is the plain mean until there are enough rounds, so the first weights leave no trace."""
    share, before = max(1 - decay, 1 / (state.round + 1)), strip_prefix(_AVERAGE, state.server)
    average = {
        name: torch.where(new.isfinite(), before.get(name, new).lerp(new, share), new)
        for name, new in weights.items()
        if decay and new.is_floating_point()
    }
    return add_prefix(_AVERAGE, average)


def _is_finite(values: Tensors, state: State) -> bool:
    names = [name for name, value in values.items() if value.is_floating_point()]
    finite = torch.stack([values[name].sum() for name in names]).isfinite().tolist()
    # A model may hold a constant mask of infinities.
    return all(
        fine or (name in state.weights and values[name].equal(state.weights[name]))
        for name, fine in zip(names, finite, strict=True)
    )


def _refuse_divergence(update: Update, state: State) -> None:
    values = update.weights | add_prefix("stats", update.stats) | add_prefix("sums", update.sums)
    if not _is_finite(values, state):
        cause = f": client {update.client}'s loss or weights are no longer finite"
        raise divergence_error(state, cause)


def divergence_error(state: State, cause: str) -> MuskoxError:
    kept = f" The checkpoint of round {state.round} is kept." if state.round else ""
    return MuskoxError(
        f"{DIVERGED} in round {state.round + 1}{cause}.{kept} Lower training.lr or set "
        "training.clip, in a new run."
    )
