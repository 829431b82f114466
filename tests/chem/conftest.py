import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="module")
def _pyscf_on_one_thread():
    """Its threads spin while they wait, which takes minutes when other tests have the cores."""
    with threadpool_limits(1):
        yield
