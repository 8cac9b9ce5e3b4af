import math

import pytest


@pytest.fixture
def share_of(request):
    """Scales a number of cases by `--share`, to at least one."""
    return lambda count: math.ceil(count * request.config.option.share)
