import pytest

from muskox.faces.detection import mtcnn_networks
from tests.support.faces_support import cache_detector_weights


@pytest.fixture(scope="package", autouse=True)
def detector_weights(tmp_path_factory):
    """They then stay in memory. test_photos.py tests their conversion in another process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUSKOX_DATA", str(tmp_path_factory.mktemp("detector")))
        cache_detector_weights()
        mtcnn_networks.load_weights()
