"""The two ways in which a command stops early, and help with misspelt names."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the cure; the exit code is 2."""


class RunFailed(Exception):
    """Training went wrong, so the run has no record. The exit code is 1."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    choices = sorted(known)
    nearest = get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return UserError(f"Unknown {kind} '{name}'.{hint} Choose from: {', '.join(choices) or '(none)'}.")


def listing(items: Sequence[str], most: int = 20) -> str:
    """Indented lines, to follow a colon."""
    more = [f"and {len(items) - most} more"] * (len(items) > most)
    return "".join(f"\n  {item}" for item in (*items[:most], *more))


def _folded(name: str) -> str:
    return name.strip().lower().replace("-", "").replace("_", "")


def match_name(kind: str, name: str, known: Iterable[str]) -> str:
    """The known spelling of `name`. Case, hyphens and underscores do not matter."""
    spellings = {_folded(choice): choice for choice in known}
    if _folded(name) not in spellings:
        raise unknown(kind, name, spellings.values())
    return spellings[_folded(name)]
