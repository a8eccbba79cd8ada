"""Stored runs, scores, exports, galleries, cards and ledgers give the answers that they gave."""

import json
from pathlib import Path

from tests.released import harness
from tests.released.checks import QUIET, assert_holds, for_each_in

pytestmark = QUIET


@for_each_in("questions")
def test_a_command_answers_as_its_release_did(expected, name):
    question = expected["questions"][name]
    *first, last = question["commands"]
    if {"home", "stranger.png"} & {word for each in question["commands"] for word in each}:
        harness.write_household()
    for command in first:
        harness.run_command(*command)
    if last[0] == "predict" and Path("classifier").exists():  # e458da4's, and its upgrade step
        last = [*last, "--prevalence", "training"]
    then = json.dumps(question["answer"]).replace(expected["scratch"], Path.cwd().as_posix())
    assert_holds(harness.ask(*last), json.loads(then))
