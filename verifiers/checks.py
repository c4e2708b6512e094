"""Checks: the things that a finished task must show."""

from typing import Annotated, Literal

from pydantic import Field

from .attempt import Attempt, Call, StrictModel, Tables
from .conversation import messages
from .matching import contains, is_call, mentions, numbers_in


class _Check(StrictModel):
    name: str
    weight: float = Field(default=1.0, gt=0)


class StateCheck(_Check):
    """A record ends with these field values."""

    type: Literal["state"]
    table: str
    id: str
    equals: dict[str, object]
    may_be_created: bool = False  # the record need not exist when the episode starts

    def passes(self, attempt: Attempt) -> bool:
        return contains(attempt.after.get(self.table, {}).get(self.id), self.equals)


class ChangesCheck(_Check):
    """The episode changed exactly these records, to exactly these contents."""

    type: Literal["changes"]
    records: Tables

    def passes(self, attempt: Attempt) -> bool:
        changed = {(table, key): attempt.after.get(table, {}).get(key) for table, key in attempt.changed_fields()}
        return changed == {(table, key): record for table, each in self.records.items() for key, record in each.items()}


class CalledCheck(_Check):
    """A call ran without an error."""

    type: Literal["called"]
    call: Call

    def passes(self, attempt: Attempt) -> bool:
        return any(is_call(logged, self.call) for logged in attempt.log)


class EventCheck(_Check):
    """The log holds this event: the customer's "confirmed" or "withdrew", or one that a tool raises."""

    type: Literal["event"]
    event: str

    def passes(self, attempt: Attempt) -> bool:
        return any(logged.event == self.event for logged in attempt.log)


class ToldCheck(_Check):
    """A message to the customer gave this word or number, and not by listing every number there is."""

    type: Literal["told"]
    text: str = Field(min_length=1)
    max_numbers: int = Field(default=60, ge=1)  # different numbers in all messages together

    def passes(self, attempt: Attempt) -> bool:
        said = "\n".join(messages(attempt))
        return mentions(said, self.text) and len(numbers_in(said)) <= self.max_numbers


Check = Annotated[StateCheck | ChangesCheck | CalledCheck | EventCheck | ToldCheck, Field(discriminator="type")]
