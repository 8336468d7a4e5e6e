from pkgutil import resolve_name

import pytest
from threadpoolctl import threadpool_limits

from forecomb.backtest.learners import LEARNERS


@pytest.fixture(params=LEARNERS)
def learner(request):
    """Yield each built-in learner, limited to one thread as in a backtest."""
    with threadpool_limits(1):
        yield resolve_name(LEARNERS[request.param])()
