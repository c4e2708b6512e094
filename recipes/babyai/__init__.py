"""BabyAI's grid worlds as text, with their own reward."""

import contextlib
import io
import random
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT, OBJECT_TO_IDX
from minigrid.utils.baby_ai_bot import BabyAIBot

from verl_plugins.environments.gym import GymEnvironment
from verl_plugins.sandbox import Domain, Ticket
from verl_plugins.verifiers import Call

LEVELS = ("GoToObj", "GoToLocalS6N3", "PickupDist", "OpenRedDoor", "PutNextLocalS5N3")
THINGS = [OBJECT_TO_IDX[name] for name in ("door", "key", "ball", "box")]
MAX_STEPS, RANDOM_STEPS = 16, 0.6  # of a demonstration; the share of a flawed one's steps


def describe(observation: Mapping[str, Any]) -> str:
    """The mission, the free cells ahead, and each thing in view. `F2L1` is two cells forward and one to the left."""
    view = observation["image"][:, ::-1]  # [left to right, near to far, (type, colour, state)]
    middle = len(view) // 2
    ahead = [*(view[middle, 1:, 0] == OBJECT_TO_IDX["empty"]), False].index(False)
    words = [observation["mission"], f"free{ahead}"]
    for column, forward in np.argwhere(np.isin(view[..., 0], THINGS)).tolist():
        thing, colour, _ = view[column, forward]
        side = f"{'L' if column < middle else 'R'}{abs(column - middle)}" * (column != middle)
        words += [IDX_TO_COLOR[colour], IDX_TO_OBJECT[thing], f"F{forward}{side}" if forward or side else "held"]
    return " ".join(words)


class _Quiet(gymnasium.Wrapper[Any, Any, Any, Any]):
    def reset(self, **options: Any) -> Any:
        with contextlib.redirect_stdout(io.StringIO()):  # a level prints each layout that it rejects
            return super().reset(**options)


def _make(level: str) -> _Quiet:
    return _Quiet(gymnasium.make(f"BabyAI-{level}-v0").unwrapped)


def demonstrate(ticket: Ticket, wording: str, rng: random.Random | None) -> list[Call]:
    return [Call(name=action.name) for action in _bot_steps(ticket, rng)]


def _bot_steps(ticket: Ticket, rng: random.Random | None) -> Iterator[Actions]:
    """minigrid's own bot. A flawed one sometimes moves at random, and plans again from there."""
    env = WORLD.start(ticket).env
    bot, action = BabyAIBot(env), None
    for _ in range(MAX_STEPS):
        action = bot.replan(action)
        if rng and rng.random() < RANDOM_STEPS:
            action = rng.choice([Actions.left, Actions.right, Actions.forward])
        yield action
        if any(env.step(action)[2:4]):
            return


WORLD = GymEnvironment(LEVELS, [action.name for action in Actions], describe, _make, blocks=False)
DOMAIN = Domain.of(WORLD, demonstrate=demonstrate)
