"""What the server has learnt of its sites. It is kept beside the checkpoint, so a resumed server need not ask again."""

from collections import Counter
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ffscil.errors import UserError
from ffscil.io.files import write_atomic
from ffscil.sites.messages import Ready

ROSTER_FILE = "sites.json"


class Roster(BaseModel):
    format_version: int = 1
    run: str  # random, and the name under which sites store their state
    classes: list[str]
    fingerprint: str
    ready: dict[str, Ready] = {}
    # Who was skipped and why. A step that is repeated after a kill replaces its entry.
    skipped_exchanges: dict[int, dict[str, str]] = {}
    skipped_tests: dict[int, dict[str, str]] = {}  # by task
    untested: dict[int, list[str]] = {}  # by task, the classes whose test images were all at skipped sites

    def save(self, run_dir: Path) -> None:
        write_atomic(run_dir / ROSTER_FILE, self.model_dump_json())

    def notes(self) -> list[str]:
        notes = []
        for name in sorted({name for skipped in self.skipped_exchanges.values() for name in skipped}):
            reasons = Counter(skipped[name] for skipped in self.skipped_exchanges.values() if name in skipped)
            notes.append(f"site {name} was skipped in {reasons.total()} of the exchanges ({'; '.join(reasons)})")
        for name in sorted({name for skipped in self.skipped_tests.values() for name in skipped}):
            sessions = ", ".join(str(task) for task, skipped in self.skipped_tests.items() if name in skipped)
            notes.append(f"the test images of site {name} are missing from these sessions: {sessions}")
        for task, classes in self.untested.items():
            if classes:
                notes.append(
                    f"in session {task} no site tested these classes, so they count as wrong: {', '.join(classes)}"
                )
        return notes


def stored_roster(run_dir: Path) -> Roster | None:
    path = run_dir / ROSTER_FILE
    if not path.is_file():
        return None
    try:
        roster = Roster.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise UserError(f"{path} is damaged. Restore it, or delete {run_dir} to train from the start.") from error
    if roster.format_version > Roster.model_fields["format_version"].default:
        raise UserError(f"{path} is from a newer ffscil. Upgrade to read it.")
    return roster
