import platform
import sys

import pytest


@pytest.fixture
def unit():
    """AMX, for the programs that the test compiles and runs."""
    from tests.kernels.emulated_amx import with_amx

    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the machine code is for Linux on x86-64")
    with with_amx() as emulated:
        yield emulated
