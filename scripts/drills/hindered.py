"""The after-sales domain with a delay or a fault in `get_order`, which nearly every episode calls once."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from verl_plugins.recipes.aftersales import DOMAIN as SOUND
from verl_plugins.sandbox import Domain


def hindered_domain(hinder: Callable[..., Awaitable[None]]) -> Domain:
    """`hinder` is awaited before each call, with the call's arguments."""
    sound = SOUND.tools["get_order"].function

    @functools.wraps(sound)
    async def get_order(state: Any, **arguments: Any) -> Any:
        await hinder(**arguments)
        return sound(state, **arguments)

    tools = SOUND.tools | {"get_order": get_order}
    return Domain(tools.values(), wordings=SOUND.wordings, make_ticket=SOUND.make_ticket)
