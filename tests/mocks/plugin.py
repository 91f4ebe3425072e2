"""A pytest plugin that runs the tests marked `gpu` on mocks of NVIDIA's libraries: `pytest -p mocks.plugin`.

A process cannot go back to the real libraries, so this needs one of its own.
"""

import tempfile
from pathlib import Path

import mocks.cublaslt
import mocks.driver
import mocks.library
import mocks.solvers
import pytest

from braze.devices.cuda import toolchain


def pytest_configure(config):
    directory = tempfile.TemporaryDirectory()
    config.add_cleanup(directory.cleanup)
    mocks.driver.install(Path(directory.name))
    mocks.cublaslt.install(Path(directory.name))
    mocks.solvers.install(Path(directory.name))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Without the mark, a test is not skipped for the lack of a GPU."""
    for item in items:
        for node in item.listchain():
            node.own_markers[:] = [marker for marker in node.own_markers if marker.name != "gpu"]


@pytest.fixture(autouse=True)
def obey_the_mocks(monkeypatch):
    assemble = toolchain.assemble

    def remember_source(ptx, architecture, **options):
        mocks.driver.last_assembled = ptx = ptx() if callable(ptx) else ptx
        return assemble(ptx, architecture, **options)

    monkeypatch.setattr(toolchain, "assemble", remember_source)
    yield
    mocks.driver.refusals.clear()
    broken, mocks.library.violations[:] = list(mocks.library.violations), []
    assert not broken, broken[0]
