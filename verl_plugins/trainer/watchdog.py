"""Ends a run whose actors die. verl starts rollouts without waiting on them, so it would poll for ever."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping

import ray
from ray.actor import ActorHandle
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError

from verl_plugins.errors import RunStopped

PING_EVERY_S = 1.0
GRACE_S = 20.0  # for the trainer to stop by itself
QUEUE_CONTROLLER = "TransferQueueController"
QUEUE_NAMESPACE = "transfer_queue"
QUEUE_UNIT = "TransferQueueStorageUnit"


class Watchdog:
    """Pings the run's actors from a thread. After a death it gives the trainer time to stop, then ends the process."""

    def __init__(self, actors: Mapping[str, list[ActorHandle]]) -> None:
        """`actors` has handles by role."""
        self._actors = [(role, handle) for role, handles in actors.items() for handle in handles]
        self._cause: str | None = None
        self._closed = threading.Event()
        self._announced = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def check(self) -> None:
        if self._cause:
            raise RunStopped("outage", self._cause)

    @contextlib.contextmanager
    def naming_deaths(self) -> Iterator[None]:
        """The trainer may call a dead actor before a ping has found it, and Ray's error names no role."""
        try:
            yield
        except (ActorDiedError, OutOfMemoryError):
            self._announced.wait(3 * PING_EVERY_S)
            self.check()
            raise

    def close(self) -> None:
        """After a death the deadline stands, because verl's own clean-up may hang on the dead actor."""
        self._closed.set()

    def _watch(self) -> None:
        pings: dict[int, ray.ObjectRef] = {}  # one at a time for each actor, however busy it is
        while not self._cause:
            if self._closed.wait(PING_EVERY_S):
                return
            for number, (role, handle) in enumerate(self._actors):
                if number in pings:
                    answered, _ = ray.wait([pings[number]], timeout=0)
                    if not answered:
                        continue
                    self._read_answer(role, pings[number])
                pings[number] = handle.__ray_ready__.remote()
        if not self._closed.is_set():
            print(f"ballast: {self._cause}", file=sys.stderr, flush=True)
            self._announced.set()
            time.sleep(GRACE_S)
            os._exit(1)

    def _read_answer(self, role: str, ping: ray.ObjectRef) -> None:
        try:
            ray.get(ping)
        except OutOfMemoryError:  # Ray's own monitor killed it, which is no ActorDiedError
            self._cause = f"{role} was killed because its machine ran out of memory; free some, and launch again"
        except ActorDiedError as error:
            reason = str(error).strip().splitlines()[-1]
            self._cause = f"{role} died; launch again to resume from the last checkpoint. Ray says: {reason}"
        except RayError:  # such as a lost connection; a later ping tells whether it was a death
            pass


def actors_of(manager: object) -> list[ActorHandle]:
    """Finds the workers of an agent loop manager. One of the user's own may keep them under any name."""
    workers = getattr(manager, "agent_loop_workers", None)
    if workers:
        return list(workers)
    held = []
    for value in vars(manager).values():
        held += value if isinstance(value, list) else [value]
    return [value for value in held if isinstance(value, ActorHandle)]


def queue_actors() -> list[ActorHandle]:
    units = [ray.get_actor(name) for name in ray.util.list_named_actors() if name.startswith(QUEUE_UNIT)]
    return [ray.get_actor(QUEUE_CONTROLLER, namespace=QUEUE_NAMESPACE), *units]
