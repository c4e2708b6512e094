"""Calling other people's code with a deadline."""

import asyncio
import concurrent.futures
import ctypes
import inspect
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


class Overdue(TimeoutError):
    """The deadline passed. A TimeoutError that the function itself raised is not this."""


async def call_with_deadline(function: Callable[[], object], timeout_s: float, inline: bool = False) -> Any:
    """Run a plain function in a thread of its own, unless `inline`, and await what is awaitable. Raises Overdue."""
    deadline = asyncio.timeout(timeout_s)
    try:
        async with deadline:
            result = function() if inline or inspect.iscoroutinefunction(function) else await _in_thread(function)
            while inspect.isawaitable(result):  # a plain decorator hides that a function is async
                result = await result
    except TimeoutError:
        if deadline.expired():
            raise Overdue from None
        raise
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("it yields, so its body never ran; return the result")
    return result


def run_to_end(work: Coroutine[object, object, Result]) -> Result:
    """`asyncio.run` for plain code that may itself be running inside an event loop."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, work).result()


async def _in_thread(function: Callable[[], object]) -> Any:
    # An error travels as a result, for a future drops StopIteration and takes CancelledError as its own.
    outcome: concurrent.futures.Future[tuple[Any, Exception | None]] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result((function(), None))
        except Exception as error:
            outcome.set_result((None, error))
        except SystemExit:
            outcome.set_result((None, RuntimeError("it called sys.exit()")))
        except BaseException as error:
            outcome.set_result((None, RuntimeError(f"it ended with {type(error).__name__}")))

    # Not a pool: hung calls would use up its threads and block the interpreter's exit.
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        result, error = await asyncio.wrap_future(outcome)
    finally:
        if not outcome.done():
            # Ends a Python loop now, and a blocking system call as soon as it returns.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    if error is not None:
        raise error
    return result
