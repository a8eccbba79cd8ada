import socket

import pytest


@pytest.fixture(scope="package", autouse=True)
def no_network():
    """Ray listens on every address, and both it and Flower would call home if a switch changed."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("Run these with `make test-deployments`, which leaves them loopback alone.")
