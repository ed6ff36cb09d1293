"""`ffscil check`: a method against the contract."""

from argparse import Namespace
from textwrap import indent

from ffscil.cli.starting import import_networks
from ffscil.contract.rules import Rule
from ffscil.io.console import say
from ffscil.plan import parse_assignments
from ffscil.protocol.metrics import STRICT
from ffscil.registry import find_method

MARGIN = 9


def check(args: Namespace) -> int:
    name, overrides = find_method(args.method).info.name, parse_assignments(args.set)
    say(f"Checking {name} on a toy problem with tiny random networks. It may take a minute.")
    import_networks()
    from ffscil.contract.suite import check_method

    verdict = check_method(name, overrides)
    for rule in Rule:
        breaches = [breach for breach in verdict.breaches if breach.rule is rule]
        mark = "FAILED" if breaches else "ok" if rule in verdict.tested else "untested"
        print(f"{mark:<{MARGIN}}{rule.value}")
        for breach in breaches:
            print(indent(breach.what + (f"\nTo mend it: {breach.cure}" if breach.cure else ""), " " * MARGIN))
    if verdict.breaches or verdict.record is None:
        print(f"{name} breaks the contract. Mend it and check again.")
        return 1
    figures = ", ".join(f"{figure:.0f}" for figure in verdict.record.row(STRICT))
    print(f"{name} keeps the contract. Its accuracy in the toy's sessions (%): {figures}.")
    return 0
