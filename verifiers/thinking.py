"""Tells what a model answered from what it only thought."""

import json

THINK, END_THINK = "<think>", "</think>"


def without_thinking(text: str) -> str:
    """What follows the last thinking block, up to any that never closes: unfinished thinking is no answer."""
    for rest in (text, text.partition(END_THINK)[2]):
        if _is_json_document(rest):  # a tag in one of its strings is text
            return rest.strip()
    return text.rpartition(END_THINK)[2].partition(THINK)[0].strip()


def opens_thinking(prompt: str) -> bool:
    """Whether a chat template left the model inside a thinking block, whose opening tag its turn will then lack."""
    return prompt.rstrip().endswith(THINK)


def marked_if_unfinished(turn: str) -> str:
    """For a turn that began inside a thinking block, and would otherwise pass for an answer."""
    return turn if END_THINK in turn else THINK + turn


def _is_json_document(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False
