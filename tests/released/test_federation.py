"""A release's federation carries on, with the keys, invitations and ledgers that it left."""

import json
from pathlib import Path

from tests.released import harness
from tests.released.checks import (
    QUIET,
    assert_ends_as,
    assert_holds,
    for_each_in,
    for_each_release,
    read_bytes,
)

pytestmark = QUIET


def get_out(command):
    return command[command.index("--out") + 1]


@for_each_release("serve_again")
def test_a_finished_federation_reports_again_from_its_sites_stored_scores(expected):
    path = Path(get_out(expected["serve_again"]), "summary.json")
    summary = harness.drop_prose(harness.read_json(path))
    del summary["format"]
    path.unlink()
    harness.move_to_a_free_port()
    harness.run_command(*expected["serve_again"])
    assert_holds(harness.read_json(path), summary)


@for_each_in("sites")
def test_a_site_keeps_its_key(expected, name):
    printed = harness.run_command("federation", "fingerprint", *harness.locate_site(name))
    assert printed == expected["sites"][name]["fingerprint"]


@for_each_release("federation")
def test_a_federation_carries_on_to_where_its_release_came(expected):
    federation = expected["federation"]
    run, commands = federation["run"], federation["commands"]
    logs = {path: path.read_text() for path in Path().rglob("audit.jsonl")}
    (done,) = read_bytes(f"{run}/metrics.jsonl").values()
    harness.move_to_a_free_port()
    harness.run_together(commands)

    assert Path(run, "metrics.jsonl").read_bytes().startswith(done)
    assert_ends_as(run, federation["ending"])
    for site in harness.SITES:
        assert harness.sketch(get_out(commands[site])) == harness.sketch(run)
    for site, then in expected.get("sites", {}).items():
        status = harness.ask("federation", "status", *harness.locate_site(site))
        assert_holds(status, then["at_the_end"], tolerance=0.01)
    for path, before in logs.items():
        assert path.read_text().startswith(before)
        assert [json.loads(line) for line in path.read_text().removeprefix(before).splitlines()]
