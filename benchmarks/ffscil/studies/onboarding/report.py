"""The onboarding study's tables and figures."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ffscil.reporting.figures import add_legend, panels
from ffscil.reporting.render.table import Block, Column, Number, Row, Table
from ffscil.studies.findings import Findings, draw_series

LABELS = {
    "fine-tuning": "Fine-tuning",
    "lwf": "LwF",
    "ewc": "EWC",
    "global": "GLOBAL",
    "local": "LOCAL",
    "dual": "DUAL",
}
SETTINGS = {"labelled": "With labels", "end_to_end": "End to end"}
SIDES = {"old": "Old", "new": "New"}


def _at(findings: Findings, *path: str | int, digits: int = 1) -> Number:
    """Collect the value under these nested keys, over the seeds that have one."""
    values: list[Any] = [record.figures for record in findings.of()]
    for key in path:
        values = [value[key] for value in values]
    return Number([value for value in values if value is not None], digits)


def add_results(findings: Findings) -> None:
    first = findings.records[0].figures
    base: Row = [str(len(first["old_classes"])), _at(findings, "before"), _at(findings, "acceptance")]
    columns = [Column("Old classes"), Column("Accuracy (%)"), Column("Familiar records accepted (%)")]
    findings.add_table("federation", "The base federation", Table(columns, [Block([base])]), "labelled" not in first)
    if "labelled" not in first:
        return
    findings.add_table("accuracy", "Accuracy after onboarding (%)", _accuracy(findings), show=True)
    findings.add_table("screening", "Screening the joining site's pool", _screening(findings), show=True)
    findings.add_table("grouping", "Grouping the flagged records", _grouping(findings), show=True)
    findings.add_table("weights", "The weight sweeps of LwF and EWC, with labels (%)", _weights(findings))
    findings.add_table("grid", "LOCAL's accuracy (%) by labelled and retained records per class", _grid(findings))
    findings.add_plot("tradeoff", "Old against new accuracy, with labels", _tradeoff)
    findings.add_plot("grid_map", "LOCAL's accuracy by labelled and retained records per class", _grid_map)


def _accuracy(findings: Findings) -> Table:
    def cells(setting: str, method: str) -> Row:
        forgetting = Number([one.figures["before"] - one.figures[setting][method]["old"] for one in findings.of()], 1)
        return [*(_at(findings, setting, method, side) for side in SIDES), forgetting]

    better = {"Old": 1, "New": 1, "Forgetting": -1}
    columns = [Column(name, (heading,), way) for heading in SETTINGS.values() for name, way in better.items()]
    rows: list[Row] = [
        [label, *(c for one in SETTINGS for c in cells(one, method))] for method, label in LABELS.items()
    ]
    notes = [
        f"Arriving: {', '.join(findings.records[0].figures['arriving_classes'])}. With labels: the mean over all "
        "arrival patterns. End to end: all arrive, and labels only score.",
        "The baselines take the weight and the number of rounds with the best harmonic mean on validation records.",
    ]
    return Table([Column("Method"), *columns], [Block(rows)], notes)


def _screening(findings: Findings) -> Table:
    def area(score: str) -> Number:
        return _at(findings, "screening", score, digits=3)

    rows: list[Row] = [
        ["Reconstruction experts", area("experts"), _at(findings, "screening", "recall"), _at(findings, "acceptance")],
        ["Maximum softmax", area("softmax"), Number(), Number()],
        ["Energy", area("energy"), Number(), Number()],
    ]
    columns = [Column("Score"), Column("ROC-AUC", better=1), Column("New flagged (%)"), Column("Familiar accepted (%)")]
    return Table(columns, [Block(rows)])


def _grouping(findings: Findings) -> Table:
    keys = {"arriving": "Arriving classes", "flagged": "Flagged", "groups": "Groups", "unassigned": "Unassigned"}
    rows: list[Row] = []
    for record in findings.of():
        grouping = record.figures["grouping"]
        agreement = Number([] if grouping["ari"] is None else [grouping["ari"]], 3)
        rows.append([str(record.seed), *(Number([grouping[key]], 0) for key in keys), agreement])
    mean: Row = ["Mean", *(_at(findings, "grouping", key) for key in keys), _at(findings, "grouping", "ari", digits=3)]
    columns = [Column(heading) for heading in ("Seed", *keys.values(), "ARI")]
    return Table(columns, [Block([*rows, mean])], ["ARI is taken on the assigned records."])


def _weights(findings: Findings) -> Table:
    rows: list[Row] = [
        [
            LABELS[name],
            f"{one['weight']:g}",
            *(_at(findings, "sweeps", name, at, key) for key in (*SIDES, "validation", "rounds")),
        ]
        for name, sweep in findings.records[0].figures["sweeps"].items()
        for at, one in enumerate(sweep)
    ]
    return Table(
        [Column(name) for name in ("Method", "Weight", "Old", "New", "Harmonic, validation", "Rounds")], [Block(rows)]
    )


def _grid(findings: Findings) -> Table:
    side = findings.settings["grid_side"]
    columns = [Column(f"n={n + 1}", (heading,)) for heading in SIDES.values() for n in range(side)]
    rows: list[Row] = [
        [f"b={b}", *(_at(findings, "grid", b, n, key) for key in SIDES for n in range(side))] for b in range(side + 1)
    ]
    return Table([Column("Retained"), *columns], [Block(rows)])


def _tradeoff(findings: Findings) -> Figure:
    figure, (axes,) = panels(1, 2.4, legend_entries=len(LABELS))
    sweeps = findings.records[0].figures["sweeps"]
    for index, (method, label) in enumerate(LABELS.items()):
        swept = [("sweeps", method, at) for at in range(len(sweeps.get(method, [])))]
        paths: list[Any] = swept or [("labelled", method)]
        new, old = ([_at(findings, *path, side).mean for path in paths] for side in ("new", "old"))
        draw_series(axes, new, old, label, index, "-" if method in sweeps else "")
    axes.set(xlabel="New-class accuracy (%)", ylabel="Old-class accuracy (%)")
    add_legend(figure)
    return figure


def _grid_map(findings: Findings) -> Figure:
    side = findings.settings["grid_side"]
    figure, all_axes = panels(2, 2.3)
    for axes, (key, heading) in zip(all_axes, SIDES.items(), strict=True):
        means = np.array([[_at(findings, "grid", b, n, key).mean for n in range(side)] for b in range(side + 1)])
        axes.imshow(means, vmin=0, vmax=100, cmap="cividis", aspect="auto", origin="lower")
        for (b, n), mean in np.ndenumerate(means):
            axes.text(n, b, f"{mean:.0f}", ha="center", va="center", color="black" if mean > 55 else "white")
        axes.set(
            title=f"{heading}-class accuracy (%)", xlabel="Labelled per new class", ylabel="Retained per old class"
        )
        axes.set_xticks(range(side), [str(n + 1) for n in range(side)])
    return figure
