"""Tickets as a verl data set, and any verl data set as the router's catalog."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from omegaconf import DictConfig
from torch.utils.data import Dataset
from verl.utils.dataset.rl_dataset import collate_fn

from ..config import plain
from ..errors import BadInput
from ..loading import load_domain
from ..reward import marked
from ..routing.catalog import Catalog, Task
from ..settings import Settings
from ..tickets import load_tickets
from .agent_loop import AGENT_NAME  # agent workers import the data set's class, and so register the loop


class TicketDataset(Dataset[dict[str, Any]]):
    def __init__(self, data_files: Any, config: DictConfig, max_samples: int = -1, **_: Any) -> None:
        settings = Settings.parse(plain(config.ballast))
        self.domain = load_domain(settings)
        tickets = load_tickets(plain(data_files), self.domain, settings.tickets)
        self.tickets = tickets[:max_samples] if max_samples > 0 else tickets

    def __len__(self) -> int:
        return len(self.tickets)

    def __getitem__(self, index: int) -> dict[str, Any]:
        ticket = self.tickets[index]
        return {
            "raw_prompt": self.domain.opening_messages(ticket),
            "data_source": ticket.kind,
            "agent_name": AGENT_NAME,
            "index": index,
            # As a string, nested records cross Arrow and NumPy unchanged and cannot be shared between siblings.
            "reward_model": {"ground_truth": ticket.model_dump_json()},
            "extra_info": {"task_id": ticket.id},
            "dummy_tensor": torch.zeros(1, dtype=torch.uint8),  # verl sizes a batch by its tensors
        }

    def drop_unrunnable(self) -> None:
        """For the shadow set: no policy can solve a ticket whose tool is missing, so it says nothing about this one."""
        self.tickets = [ticket for ticket in self.tickets if not self.domain.missing_tools(ticket)]


def collate_shadow(rows: list[dict[str, Any]]) -> Any:
    return collate_fn([marked(row, shadow=True) for row in rows])


def catalog_of(dataset: Any, prompt_key: str = "prompt") -> Catalog:
    if isinstance(dataset, TicketDataset):
        domain = dataset.domain
        tasks = (Task(t.id, t.kind, len(t.rubric.stages), tuple(domain.missing_tools(t))) for t in dataset.tickets)
        return Catalog(tasks, domain.tools)
    return Catalog(_plain_tasks(dataset, prompt_key))


def refuse_overlap(train: Any, shadow: Any, prompt_key: str = "prompt") -> None:
    held_out = {mark: name for name, marks in _fingerprints(shadow, prompt_key) for mark in marks}
    shared = {held_out[mark] for _, marks in _fingerprints(train, prompt_key) for mark in marks if mark in held_out}
    if shared:
        raise BadInput(
            f"{len(shared)} shadow tasks, such as {min(shared)!r}, have the id or content of a training task: "
            "take them out of data.train_files or data.val_files"
        )


def fingerprint(dataset: Any, prompt_key: str = "prompt") -> str:
    """Changes with what the tasks ask and expect, and not with their order."""
    if isinstance(dataset, TicketDataset):
        tasks = (_digest(ticket.model_dump(mode="json", exclude_defaults=True)) for ticket in dataset.tickets)
        return _digest(sorted(tasks))
    return _digest(sorted(_content(row, prompt_key) for row in _rows(dataset, prompt_key)))


def _fingerprints(dataset: Any, prompt_key: str) -> Iterator[tuple[str, list[str]]]:
    if isinstance(dataset, TicketDataset):
        for ticket in dataset.tickets:
            yield ticket.id, [ticket.id, _digest([ticket.prompt, ticket.records, ticket.customer.model_dump()])]
        return
    for number, row in enumerate(_rows(dataset, prompt_key)):
        given = (row.get("extra_info") or {}).get("task_id")
        yield f"row {number}", [_content(row, prompt_key), *([] if given is None else [str(given)])]


def _content(row: dict[str, Any], prompt_key: str) -> str:
    return _digest([row.get(prompt_key, row.get("raw_prompt")), (row.get("reward_model") or {}).get("ground_truth")])


def _digest(content: Any) -> str:
    return hashlib.blake2b(json.dumps(content, default=str, sort_keys=True).encode(), digest_size=8).hexdigest()


def _plain_tasks(dataset: Any, prompt_key: str) -> Iterator[Task]:
    """Without `extra_info.task_id` a task is named by its content, so it keeps its history when rows move."""
    seen: Counter[str] = Counter()
    for row in _rows(dataset, prompt_key):
        given = (row.get("extra_info") or {}).get("task_id")
        name = _content(row, prompt_key) if given is None else str(given)
        seen[name] += 1
        yield Task(name if seen[name] == 1 else f"{name}#{seen[name]}", str(row.get("data_source") or "default"))


def _rows(dataset: Any, prompt_key: str) -> Iterator[dict[str, Any]]:
    frame = getattr(dataset, "dataframe", None)
    if frame is None or not hasattr(frame, "select_columns"):
        return (dataset[index] for index in range(len(dataset)))
    wanted = (prompt_key, "reward_model", "data_source", "extra_info")  # and so no images are decoded
    return iter(frame.select_columns([name for name in wanted if name in frame.column_names]))
