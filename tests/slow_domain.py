"""The after-sales domain with a tool that is slow for some orders, so that episodes outlast a training step."""

import asyncio
import functools
import zlib

from verl_plugins.recipes.aftersales import DOMAIN as QUICK
from verl_plugins.sandbox import Domain

SLOW_ONE_IN, DELAY_S = 3, 4


@functools.wraps(QUICK.tools["get_order"].function)
async def get_order(state, **arguments):
    if zlib.crc32(str(arguments).encode()) % SLOW_ONE_IN == 0:
        await asyncio.sleep(DELAY_S)
    return QUICK.tools["get_order"].function(state, **arguments)


DOMAIN = Domain(
    [get_order if name == "get_order" else each for name, each in QUICK.tools.items()],
    wordings=QUICK.wordings,
    make_ticket=QUICK.make_ticket,
)
