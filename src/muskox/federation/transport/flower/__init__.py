"""Everything that touches Flower, whose internals are why its version is pinned.

The coordinator holds a SuperLink's state in its own process, and serves it through the gateway. A
site is a node of that SuperLink, through Flower's own client. The stock SuperNode is not used: it
sleeps 3 s between polls, starts a process for each message, and runs whatever code it is sent.
"""

import os

from muskox import files
from muskox.federation.enrolment.credentials import LOOPBACK

# Flower reads these as it is imported. Inherited ones could open ports or switch tracing on.
for _name in [name for name in os.environ if name.startswith("FLWR_")]:
    del os.environ[_name]
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    FLWR_HOME=str(files.data_home() / "flower"),
    FLWR_LOG_LEVEL="CRITICAL",  # the coordinator says why it drops a reply, and whose
)

# Flower's client would send even loopback traffic to a proxy that the environment names.
_exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
if _exempt != "*" and LOOPBACK not in _exempt.split(","):
    os.environ["no_proxy"] = f"{_exempt},{LOOPBACK}".lstrip(",")
