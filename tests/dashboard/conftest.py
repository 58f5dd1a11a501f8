import pytest

from tests.dashboard.browser import CHROMIUM, MISSING, chromium


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip(MISSING)
    with chromium() as browser:
        yield browser
