"""Any verl data set as tasks: their names for the router, and their overlap with the shadow set."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from verl_plugins.errors import BadInput
from verl_plugins.from_logs import TurnDomain
from verl_plugins.routing import Catalog, Task
from verl_plugins.trainer.dataset import TicketDataset, VerlDataset

BOOKKEEPING = ("index", "split", "id", "task_id", "uid")  # in extra_info; they differ between two copies of a task


def catalog_of(dataset: VerlDataset, prompt_key: str = "prompt") -> Catalog:
    if isinstance(dataset, TicketDataset):
        tasks = []
        for ticket in dataset.tickets:
            missing_tools = tuple(dataset.domain.missing_tools(ticket))
            tasks.append(Task(ticket.id, ticket.kind, len(ticket.rubric.stages), missing_tools))
        return Catalog(tasks, dataset.domain.tools)
    return Catalog(_plain_tasks(dataset, prompt_key))


def refuse_overlap(train: VerlDataset, shadow: VerlDataset, prompt_key: str = "prompt") -> None:
    """Raises BadInput if a shadow task is also a training task."""
    held_out: dict[str, str] = {}
    for name, digests in _digests_by_task(shadow, prompt_key):
        held_out |= dict.fromkeys(digests, name)
    shared: set[str] = set()
    for _, digests in _digests_by_task(train, prompt_key):
        shared.update(held_out[digest] for digest in digests if digest in held_out)
    if shared:
        raise BadInput(
            f"{len(shared)} shadow tasks, such as {min(shared)!r}, have the content of a training task: "
            "take them out of data.train_files or data.val_files"
        )


def scoring_fingerprint(dataset: VerlDataset, config: dict[str, Any]) -> str:
    """Returns a digest that changes with the tasks, and with the settings that decide their rewards."""
    rules = [config.get("verifier"), config["reward"], config["ballast"]["domain"]]
    return _digest([fingerprint(dataset, config["data"]["prompt_key"]), rules])


def fingerprint(dataset: VerlDataset, prompt_key: str = "prompt") -> str:
    """Returns a digest that changes with what the tasks ask and expect, and not with their order."""
    if isinstance(dataset, TicketDataset):
        tasks = (_digest(ticket.model_dump(mode="json", exclude_defaults=True)) for ticket in dataset.tickets)
        return _digest(sorted(tasks))
    return _digest(sorted(_digest(_question_and_answer(row, prompt_key)) for row in _rows(dataset, prompt_key)))


def _digests_by_task(dataset: VerlDataset, prompt_key: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each task's name and what identifies it. An id alone does not, since people number each file from 1."""
    if isinstance(dataset, TicketDataset):
        for ticket in dataset.tickets:
            digests = [_digest([ticket.id, ticket.prompt])]
            if not isinstance(dataset.domain, TurnDomain):  # many conversations have the same turn, such as a "yes"
                digests.append(_digest([ticket.prompt, ticket.records, ticket.customer.model_dump()]))
            yield ticket.id, digests
        return
    media = [getattr(dataset, f"{kind}_key", f"{kind}s") for kind in ("image", "video", "audio")]
    for number, row in enumerate(_rows(dataset, prompt_key, media)):
        extra_info = row.get("extra_info") or {}
        # Arrow pads a column of records with nulls.
        given = {key: value for key, value in extra_info.items() if key not in BOOKKEEPING and value is not None}
        content = [*_question_and_answer(row, prompt_key), given, *(row.get(key) for key in media)]
        yield f"row {number}", [_digest(content, _media_digest)]


def _media_digest(value: object) -> str:
    """An image's own text shows only its size and its address in memory."""
    content = value.tobytes() if hasattr(value, "tobytes") else value
    return hashlib.blake2b(content).hexdigest() if isinstance(content, bytes) else str(content)


def _question_and_answer(row: dict[str, Any], prompt_key: str) -> list[object]:
    reward_model = row.get("reward_model") or {}
    return [row.get(prompt_key, row.get("raw_prompt")), reward_model.get("ground_truth")]


def _digest(content: object, default: Callable[[object], str] = str) -> str:
    return hashlib.blake2b(json.dumps(content, default=default, sort_keys=True).encode(), digest_size=8).hexdigest()


def _plain_tasks(dataset: VerlDataset, prompt_key: str) -> Iterator[Task]:
    """Without `extra_info.task_id` a task is named by its content, so it keeps its history when rows move."""
    seen: Counter[str] = Counter()
    for row in _rows(dataset, prompt_key):
        given = (row.get("extra_info") or {}).get("task_id")
        name = _digest(_question_and_answer(row, prompt_key)) if given is None else str(given)
        seen[name] += 1
        if seen[name] > 1:
            name = f"{name}#{seen[name]}"
        yield Task(name, str(row.get("data_source") or "default"))


def _rows(dataset: VerlDataset, prompt_key: str, media: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    frame = getattr(dataset, "dataframe", None)
    if frame is None or not hasattr(frame, "select_columns"):
        return (dataset[index] for index in range(len(dataset)))
    wanted = (prompt_key, "reward_model", "data_source", "extra_info", *media)  # others would be decoded in vain
    return iter(frame.select_columns([name for name in wanted if name in frame.column_names]))
