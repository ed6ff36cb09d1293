"""The rules of the contract, and a breach of one."""

from dataclasses import dataclass
from enum import Enum


class Rule(Enum):
    RUNS = "Every step runs, and returns what it should"
    KEEPS_NOTHING = "Nothing is kept on self, or anywhere else outside the state"
    COPIES = "No download, state or test image is changed in place"
    IGNORES_BATCH = "An image's logits ignore its batch"
    LEARNS = "It learns a toy problem"
    REPEATS = "A repeated seed gives the same result"
    RESUMES = "A resumed run gives the same result"
    SHARES = "A shared base task gives the same result"
    CACHES = "The feature cache changes no result"
    SURVIVES = "It survives one shot, empty rounds and classes that nobody holds, in bf16"


@dataclass(frozen=True)
class Breach:
    rule: Rule
    step: str  # its name, or nothing if no one step is at fault
    what: str
    cure: str = ""
