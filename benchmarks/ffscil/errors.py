"""The two ways in which a command stops early, and help with misspelt names."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the cure; the exit code is 2."""


class RunFailed(Exception):
    """Training went wrong, so the run has no record. The exit code is 1."""


def suggestion(name: str, known: Iterable[str], likeness: float = 0.5) -> str:
    """Find the known name that is most like `name`, if any. A shared section, such as `method.`, does not count."""
    known = sorted(known)
    section, dot, last = name[:200].lower().rpartition(".")
    beside = [choice.removeprefix(section + dot) for choice in known if dot and choice.startswith(section + dot)]
    if nearest := get_close_matches(last, beside, n=1, cutoff=likeness):
        return section + dot + nearest[0]
    same_ending = [choice for choice in known if choice.endswith(f".{last}")]
    others = [choice for choice in known if choice.removeprefix(section + dot) not in beside]
    return next(iter(same_ending or get_close_matches(section + dot + last, others, n=1, cutoff=likeness)), "")


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    choices = sorted(known)
    nearest = suggestion(name, choices)
    hint = f" Did you mean '{nearest}'?" if nearest else ""
    return UserError(f"Unknown {kind} '{name}'.{hint} Choose from: {', '.join(choices) or '(none)'}.")


def listing(items: Sequence[str], most: int = 20) -> str:
    """Write the items as indented lines, to follow a colon."""
    lines = list(items[:most])
    if len(items) > most:
        lines.append(f"and {len(items) - most} more")
    return "".join(f"\n  {line}" for line in lines)


def _folded(name: str) -> str:
    return name.strip().lower().replace("-", "").replace("_", "")


def match_name(kind: str, name: str, known: Iterable[str]) -> str:
    """Find the known spelling of `name`. Case, hyphens and underscores do not matter."""
    spellings = {_folded(choice): choice for choice in known}
    if _folded(name) not in spellings:
        raise unknown(kind, name, spellings.values())
    return spellings[_folded(name)]
