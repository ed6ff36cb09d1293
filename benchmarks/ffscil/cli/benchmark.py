"""`ffscil bench`."""

import json
from argparse import Namespace
from typing import Any

from tabulate import tabulate

from ffscil.plan import parse_assignments
from ffscil.tools.workloads import CROP_METHODS, METHODS, crop_plan, rotated_digits, workload_plan


def _measure(args: Namespace) -> list[dict[str, Any]]:
    if args.workload == "paper":
        from ffscil.tools.bench import time_rounds

        return [time_rounds(method, parse_assignments(args.set)) for method in args.methods or METHODS]
    is_crop = args.workload == "crop"
    planned, methods = (crop_plan, CROP_METHODS) if is_crop else (workload_plan, METHODS)
    plans = [planned(method, parse_assignments(args.set)) for method in args.methods or methods]
    from ffscil.tools.bench import compare, compare_crops

    dataset = rotated_digits()
    return [compare_crops(plan, dataset) if is_crop else compare(plan, dataset) for plan in plans]


def bench(args: Namespace) -> None:
    results = _measure(args)
    if args.json:
        print(json.dumps(results, indent=2))
        return
    rows = [[key, *(round(r[key], 2) if isinstance(r[key], float) else r[key] for r in results)] for key in results[0]]
    print(tabulate(rows, headers="firstrow", disable_numparse=True))
