"""What the server has learnt of its sites. It is kept beside the checkpoint, so a resumed server need not ask again."""

from collections import Counter
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ffscil.errors import UserError
from ffscil.io.files import write_atomic
from ffscil.protocol.site_data import left_out_notes
from ffscil.sites.messages import Ready

ROSTER_FILE = "sites.json"


class Roster(BaseModel):
    """The sites of one run, what they hold, and when they were skipped."""

    format_version: int = 1
    run: str  # random, and the name under which sites store their state
    classes: list[str]
    fingerprint: str
    sites: list[str] = []  # protocol 1 stored none of these three
    class_list: list[str] | None = None  # what --classes gave
    site_fingerprints: dict[str, str] = {}
    ready: dict[str, Ready] = {}
    # Who was skipped and why. A step that is repeated after a kill replaces its entry.
    skipped_exchanges: dict[int, dict[str, str]] = {}
    skipped_tests: dict[int, dict[str, str]] = {}  # by task
    untested: dict[int, list[str]] = {}  # by task, the classes whose test images were all at skipped sites

    @property
    def skipped(self) -> set[str]:
        return set().union(*self.skipped_exchanges.values(), *self.skipped_tests.values())

    def is_for(self, sites: list[str], class_list: list[str]) -> bool:
        """Say whether the run was started with these --sites and --classes."""
        if self.class_list is None:
            return sites == sorted({*self.ready, *self.skipped}) and class_list in ([], self.classes)
        return (sites, class_list) == (self.sites, self.class_list)

    def save(self, run_dir: Path) -> None:
        write_atomic(run_dir / ROSTER_FILE, self.model_dump_json())

    def data_notes(self) -> list[str]:
        """List what the tables must say of the sites' images."""
        ready = dict(sorted(self.ready.items()))
        notes = left_out_notes({name: site.classes for name, site in ready.items()}, self.classes)
        return notes + [
            f"Site {name}: {site.copied_test_images} test images are copies of training images, and are left out."
            for name, site in ready.items()
            if site.copied_test_images
        ]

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
