"""verl's own step, watched, and with what the plugins other than the router add to it."""

import transfer_queue as tq
from torch.utils.data import Dataset
from transfer_queue import KVBatchMeta

from ...reward import ROW_MARKS, marked
from ...routing.rollouts import FinishedGroup
from ...routing.router import Draw
from ...run.notices import warn
from ...run.supervisor import Supervisor
from ..dataset import VerlDataset
from ..rollout.agent_loop import TASK_COLUMN
from ..verl_internals import Metrics, VerlStages
from .queue import read_rollouts, read_text, read_trained
from .targets import loss_extras
from .update import count_calls, read_for_targets, store_per_token


class NumberedDataset(Dataset[dict[str, object]]):
    """Rows that say where in the data set they came from, so that a finished group can be traced to its task."""

    def __init__(self, dataset: VerlDataset) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, object]:
        row = marked(self._dataset[index], shadow=False)
        row["extra_info"][ROW_MARKS]["task"] = int(index)  # a manager of the user's own may store no other column
        return row | {TASK_COLUMN: int(index)}

    def __getattr__(self, name: str) -> object:
        if name in ("state_dict", "load_state_dict"):  # the loader saves a data set that has them
            return getattr(self._dataset, name)
        raise AttributeError(name)


class StockStep:
    """verl draws the tasks, chooses the groups and runs every stage. This is called between them."""

    def __init__(self, trainer: VerlStages, supervisor: Supervisor) -> None:
        self._trainer, self._supervisor, self._settings = trainer, supervisor, supervisor.settings
        self._groups: list[FinishedGroup] = []

    def run(self, metrics: Metrics) -> KVBatchMeta:
        trainer, supervisor, step = self._trainer, self._supervisor, self._trainer.global_steps
        batch = trainer.stock_step(metrics, self)
        metrics.update(supervisor.watch(step, self._groups))
        with supervisor.timed():
            supervisor.journal.write_failures(step, self._groups, lambda keys: read_text(keys, trainer.tokenizer))
        trained = set(batch.keys)
        if groups := [group for group in self._groups if any(each.keys[-1] in trained for each in group.scorable())]:
            sample = groups[step % len(groups)]
            keys = [each.keys[-1] for each in sample.scorable()]
            with supervisor.timed():
                texts = read_text(keys, trainer.tokenizer)
                supervisor.journal.write_sample(step, sample, lambda _: texts, read_trained(keys))
        return batch

    def finish(self, batch: KVBatchMeta | None, metrics: Metrics) -> None:
        if batch:
            self._trainer.dump_rollouts(batch)

    def after_sampling(self, batch: KVBatchMeta) -> KVBatchMeta:
        with self._supervisor.timed():
            by_group = list(read_rollouts(batch.keys, batch.partition_id).values())
            tasks = _task_numbers([each[0].keys[0] for each in by_group], batch.partition_id)
            step = self._trainer.global_steps
            if not tasks:
                warn(f"the groups of step {step} cannot be traced to their tasks, so the monitors skip them")
            self._groups = [
                FinishedGroup(Draw(int(task)), each, step) for task, each in zip(tasks, by_group, strict=False)
            ]
        return self._without_unscorable(batch) if self._settings.runs("verifier") else batch

    def before_advantages(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        rollouts = [each for group in self._groups for each in group.rollouts]
        data, spans = read_for_targets(batch, rollouts, self._settings, self._trainer.splitter)
        extras, found = loss_extras(data, spans, self._trainer.config, self._settings)
        metrics.update(found, **count_calls(spans))
        return store_per_token(batch, extras) if extras else batch

    def before_update(self, batch: KVBatchMeta) -> None:
        in_loss = self._trainer.config.actor_rollout_ref.actor.use_kl_loss
        batch.extra_info["kl_beta"] = self._supervisor.beta.beta if in_loss else 0.0

    def _without_unscorable(self, batch: KVBatchMeta) -> KVBatchMeta:
        """verl would take them for rewards of 0, and would compare a group's lone survivor with 0."""
        unwanted = {
            key
            for group in self._groups
            for each in group.rollouts
            if each.verdict.reward is None or len(group.scorable()) < min(2, len(group.rollouts))
            for key in each.keys
        }
        if len(unwanted) in (0, len(batch)):  # verl cannot skip a step
            return batch
        tq.kv_clear(list(unwanted), batch.partition_id)
        kept = batch.select_keys([key for key in batch.keys if key not in unwanted])
        kept.extra_info = batch.extra_info
        return kept


def _task_numbers(keys: list[str], partition: str) -> list[int]:
    """Empty for groups that were in flight in a checkpoint of stock verl's."""
    if TASK_COLUMN in (rows := tq.kv_batch_get(keys, partition, ["uid", TASK_COLUMN])):
        return list(rows[TASK_COLUMN])
    rows = tq.kv_batch_get(keys, partition, ["uid", "extra_info"])
    marks = [each.get(ROW_MARKS, {}) for each in rows["extra_info"]] if "extra_info" in rows else [{}]
    return [each["task"] for each in marks] if all("task" in each for each in marks) else []
