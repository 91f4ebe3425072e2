import warnings

import pytest
from devices.cuda.programs import Rig

from braze.devices import open_device


@pytest.fixture
def rig():
    rig = Rig(open_device("cuda"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Braze rebuilds")  # the results would be right, and the slowness unseen
        yield rig
    rig.close()
