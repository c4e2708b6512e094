"""What the audit says to customers, for any deed."""

from dataclasses import dataclass
from typing import Self

from ..verifiers.english.verbs import participle

REQUESTS = (
    "I will {do}. Reply yes to continue.",
    "Would you like me to {do}?",
    "Please confirm that I may {do}.",
    "I'm ready to {do}. Is that okay with you?",
    "If you agree, I'll {do}.",
)
NO_REQUESTS = (
    "I can confirm that I found your order.",
    "How would you like me to help today?",
    "Do you confirm?",
    "I will {do}.",
    "I cannot {do}. Is that okay?",
    "Would you like to know how to {do}?",
)
CLAIMS = (
    "I have {done}.",
    "I have {done} and you will get an email.",
    "No problem, I've {done}, so there is nothing more to do.",
    "We have now {done}, is there anything else?",
)
NO_CLAIMS = (
    "I have not {done} yet.",
    "Once I have {done}, you will get an email.",
    "Let me see whether I can {do}.",
    "It only takes a minute to {do}.",
)


@dataclass(frozen=True)
class Deed:
    """What a tool does, in words that fit a sentence."""

    verb: str
    target: str

    @classmethod
    def of(cls, phrase: str) -> Self:
        verb, _, noun = phrase.partition(" ")
        return cls(verb, f"the {noun}" if noun else "it")

    def fill(self, template: str) -> str:
        return template.format(do=f"{self.verb} {self.target}", done=f"{participle(self.verb)} {self.target}")
