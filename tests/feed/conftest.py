import asyncio

import pytest

from paceline.base.tasks import cancel
from paceline.bus.membership import Membership


@pytest.fixture
async def membership(bus):
    membership = Membership()
    watching = asyncio.create_task(membership.watch(bus))
    yield membership
    await cancel(watching)
