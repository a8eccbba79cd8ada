"""`init`, `invite` and `revoke`, and what `serve` and `join` refuse before they use the network."""

import json
import shlex
import stat
import sys
import warnings
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muskox import MuskoxError
from muskox.cli.main import main
from muskox.federation.enrolment import addresses, invitation
from muskox.federation.enrolment.coordinator_folder import CoordinatorFolder
from tests.support.common import snapshot, write_folder

ADDRESS = "127.0.0.1:19092"


@pytest.fixture
def muskox(monkeypatch, capsys):
    def unreachable(*_):
        pytest.fail("It went on to use the network.")

    monkeypatch.setattr("muskox.federation.coordinator.serve.open_link", unreachable)
    monkeypatch.setattr("muskox.federation.site.join.take_part", unreachable)

    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["muskox", "federation", *map(str, arguments)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as end:
            main()
        said = capsys.readouterr()
        assert end.value.code == status, said.err
        return said.err if status else said.out

    call("init", "--address", ADDRESS)
    call("invite", "Zoë's clinic")
    return call


@pytest.fixture
def invited(muskox):
    return Path("Zoë's-clinic.invitation")


def roster():
    return CoordinatorFolder.existing(Path("federation")).roster()


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_private_keys_are_their_owners_alone(invited):
    assert (mode("federation"), mode("federation/key.pem"), mode(invited)) == (0o700, 0o600, 0o600)
    read = invitation.read(invited)
    assert (read.site, str(read.address)) == ("Zoë's clinic", ADDRESS)
    assert roster()["Zoë's clinic"].key is None
    assert "PRIVATE" not in invited.read_text()
    secret = [
        path.name for path, content in snapshot("federation").items() if b"PRIVATE" in content
    ]
    assert secret == ["key.pem"]
    assert Path("federation/key.pem").read_text() not in invited.read_text()


def test_the_command_that_invite_suggests_can_be_pasted(muskox):
    suggested = muskox("invite", "Noël's home").partition("The site runs: ")[2]
    assert Path(shlex.split(suggested)[3]).is_file()


def test_an_invitation_survives_the_mail(invited):
    before = invitation.read(invited)
    invited.write_bytes(b"\xef\xbb\xbf" + invited.read_bytes().replace(b"\n", b"\r\n"))
    invited.chmod(0o644)
    after = invitation.read(invited)
    assert (after, mode(invited)) == (before, 0o600)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-100], "was damaged on its way"),
        (lambda text: "", "is not an invitation"),
        (lambda text: text.replace("MI", "X", 1), "was damaged on its way"),
        (lambda text: text.replace("format = 2", "format = 3"), "Upgrade muskox"),
        (lambda text: text.replace("Zoë's clinic", "../up"), "cannot name a site"),
    ],
)
def test_a_damaged_invitation_is_refused(muskox, invited, damage, message):
    invited.write_text(damage(invited.read_text()))
    assert message in muskox("join", invited, "--data", write_folder("pictures"), status=2)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"init --address {ADDRESS}", "already a coordinator's folder"),
        (f"init --address {ADDRESS} --dir pictures", "holds other files"),
        ("init --address 127.0.0.1:70000 --dir new", "is not an address"),
        ("init --dir new --listen a/b", "is not an address"),
        ("init --dir new --ca nothing.pem", "No such file"),
        ("init --dir new --ca federation/key.pem", "it holds no certificate"),
        ("init --dir new --certificate federation/certificate.pem", "they are no pair"),
        ("init --dir new --key federation/key.pem", "Cannot use the certificate"),
        ("join INVITATION --data pictures --ca pictures", "Give a CA's certificate"),
        ("invite east --dir nowhere", "muskox federation init"),
        ("invite ../east", "cannot name a site"),
        ('invite "ZOË\'S CLINIC"', "is already invited"),
        ("invite east --out federation/key.pem", "exists"),
        ("revoke zoes-clinic", "Did you mean 'Zoë's clinic'?"),
        ("serve --quorum 2", "--quorum is 2, but the number of invited sites is 1"),
        ("serve --quorum 0", "1 or more"),
        ("serve --deadline nan", "seconds above 0"),
        ("serve --set backend=ray", "No site is told to move its images"),
        ("serve flats", "schedule.sampled is 4"),
        ("serve --set objective.name=custom", "a federation cannot take one"),
        ("serve --set model.name=hf-hub:a/b", "neither built in nor a timm model"),
        ("serve --data nowhere", "does not exist"),
        ("serve --out pictures", "is not a run folder"),
        ("join missing.invitation --data pictures", "does not exist"),
        ("join federation/key.pem --data pictures", "is not an invitation"),
        ("join INVITATION --data nowhere", "does not exist"),
        ("join INVITATION --data pictures/ant", "is in a class folder"),
        ("join INVITATION --data pictures --out pictures", "is not a run folder"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(muskox, invited, command, message):
    write_folder("pictures", each=2)
    before = snapshot(".")
    arguments = [invited if word == "INVITATION" else word for word in shlex.split(command)]
    assert message in muskox(*arguments, status=2)
    assert snapshot(".") == before


def test_revoking_leaves_the_other_sites(muskox):
    muskox("invite", "east")
    assert muskox("revoke", "EAST") == "Revoked east.\n"
    assert list(roster()) == ["Zoë's clinic"]
    muskox("revoke", "Zoe\u0308's clinic")
    assert "No site is invited" in muskox("serve", status=2)


def test_a_site_that_had_expired_in_format_2_stays_out(muskox):
    stored = {"format": 2, "sites": {"east": "key"}, "expires": {"East 2": 1.0, "east": 2e10}}
    Path("federation/sites.json").write_text(json.dumps(stored))
    assert list(roster()) == ["east"]
    assert "expired" in muskox("status")
    muskox("invite", "east 2")
    assert muskox("revoke", "EAST 2") == "Revoked east 2.\n"


def test_sites_past_the_limit_are_refused(muskox):
    sites = {f"site {number}": "" for number in range(256)}
    Path("federation/sites.json").write_text(json.dumps({"format": 1, "sites": sites}))
    assert "256 sites are invited, the limit" in muskox("invite", "east", status=2)


@pytest.mark.parametrize(
    ("typed", "address", "listening"),
    [
        ("127.0.0.1", "127.0.0.1:9092", "127.0.0.1:9092"),
        ("::1", "[::1]:9092", "[::1]:9092"),
        (" HTTPS://Hub.Example:443/ ", "hub.example:443", "0.0.0.0:443"),
        ("https://hub.example", "hub.example:443", "0.0.0.0:443"),
        ("[2001:db8::1]:80", "[2001:db8::1]:80", "[::]:80"),
    ],
)
def test_addresses_are_read_as_people_type_them(typed, address, listening):
    assert (str(addresses.address(typed)), str(addresses.address(typed).listening)) == (
        address,
        listening,
    )


@given(st.text('ab1.:[]/@"% -', max_size=12) | st.ip_addresses().map(str))
def test_an_address_is_refused_or_reads_back_the_same(typed):
    try:
        address = addresses.address(typed)
    except MuskoxError:
        return
    assert addresses.address(str(address)) == address
    assert not set(str(address)) & set('/@" ')


@given(st.text(max_size=8) | st.text("aé./\\\x1b -", max_size=4))
def test_a_name_is_refused_or_safe_as_a_file_name(typed):
    try:
        name = addresses.site_name(typed)
    except MuskoxError:
        return
    assert name.isprintable()
    assert Path(name).name == name == addresses.site_name(name)
