"""The after-sales domain with a tool that is slow for some orders, so that episodes outlast a training step."""

import asyncio
import zlib

from drills.hindered import hindered_domain

SLOW_ONE_IN, DELAY_S = 3, 4


async def _maybe_wait(**arguments):
    if zlib.crc32(str(arguments).encode()) % SLOW_ONE_IN == 0:
        await asyncio.sleep(DELAY_S)


DOMAIN = hindered_domain(_maybe_wait)
