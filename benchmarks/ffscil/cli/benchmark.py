"""`ffscil bench`."""

import json
from argparse import Namespace

from tabulate import tabulate

from ffscil.bench.workload import METHODS, rotated_digits, workload_plan
from ffscil.plan import parse_assignments


def bench(args: Namespace) -> None:
    plans = [workload_plan(method, parse_assignments(args.set)) for method in args.methods or METHODS]
    from ffscil.bench.compare import compare

    dataset = rotated_digits()
    results = [compare(plan, dataset) for plan in plans]
    if args.json:
        print(json.dumps(results, indent=2))
        return
    rows = [[key, *(round(r[key], 2) if isinstance(r[key], float) else r[key] for r in results)] for key in results[0]]
    print(tabulate(rows, headers="firstrow", disable_numparse=True))
