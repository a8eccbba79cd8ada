"""A stored file that cannot be used says whether to upgrade or to restore it."""

from pathlib import Path

import pytest

from muskox import MuskoxError, migrations
from muskox.documents import Document
from muskox.store import tensor_files


class Newer(Document):
    FORMAT = 2


class Masks(Newer):
    migrated = staticmethod(migrations.site_masks)


@pytest.mark.parametrize("read", [tensor_files.read, tensor_files.read_header])
def test_tensors_in_a_newer_format_are_not_called_damaged(read):
    tensor_files.write(path := Path("a.safetensors"), {}, Newer())
    with pytest.raises(MuskoxError, match=r"^a\.safetensors has format 2.*Upgrade muskox\.$"):
        read(path, Document)


def test_damage_that_a_migration_meets_gets_a_plain_message():
    with pytest.raises(MuskoxError, match=r"masks\.json is not as muskox wrote it"):
        Masks.parse({"format": 1, "signed": ["x"]}, Path("masks.json"))
