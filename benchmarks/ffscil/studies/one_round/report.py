"""The one-round study's tables and figures."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from ffscil.plan import describe
from ffscil.reporting.figures import add_legend, panels
from ffscil.reporting.render.table import Block, Column, Number, Row, Table
from ffscil.studies.findings import Findings, draw_series
from ffscil.studies.record import StudyRecord
from ffscil.studies.study import Changes

from .settings import LAW_RANKS, LAW_SHOTS, METHODS, SHIFTS, law, sweeps

JOULES_PER_FLOP = 1e-10
JOULES_PER_BYTE = (1e-8, 1e-7, 1e-6)
# Key, heading, which way is better, and digits.
RISK = [("mean", "Excess risk", -1, 4), ("tail", "90th percentile", -1, 4), ("span", "Share of the true span", 1, 2)]
ACCURACY = [("mean", "Accuracy (%)", 1, 1), ("tail", "10th percentile", 1, 1)]
ACCURACY += [("nll", "NLL", -1, 3), ("brier", "Brier", -1, 3), ("ece", "ECE", -1, 3)]


def _metrics(findings: Findings) -> list[tuple[str, str, int, int]]:
    return RISK if findings.dataset == "synthetic" else ACCURACY


def _figure(records: Sequence[StudyRecord], key: str, digits: int = 4) -> Number:
    return Number([record.figures[key] for record in records], digits)


def _per_episode(records: Sequence[StudyRecord], cost: Callable[[StudyRecord], float], digits: int = 0) -> Number:
    return Number([cost(record) / record.figures["episodes"] for record in records], digits)


def energy(flops: float, sent_bytes: float, joules_per_byte: float) -> float:
    """Compute E = alpha_flop FLOPs + alpha_byte (C_up + C_down)."""
    return JOULES_PER_FLOP * flops + joules_per_byte * sent_bytes


def law_slope(points: Sequence[tuple[float, float]]) -> float:
    """Fit the slope of log excess risk against log(sigma^2 r / K)."""
    predicted, measured = np.log(points).T
    return float(np.polyfit(predicted, measured, 1)[0])


def add_results(findings: Findings) -> None:
    findings.add_table("methods", "Personalisation from K shots", _methods(findings), show=True)
    findings.add_table("costs", "A client's costs for each training episode, under label shift", _costs(findings), True)
    findings.add_table("sweeps", "Sweeps of the one-round method with meta-gradients", _sweeps(findings))
    findings.add_plot("curves", "Shots, rank and rounds", _curves)
    if findings.dataset != "synthetic":
        findings.add_plot("reliability", "Reliability under label shift", _reliability)
        return
    points = [_law_points(findings, seed) for seed in sorted({record.seed for record in findings.records})]
    if slopes := [law_slope(of_seed) for of_seed in points if len(of_seed) == len(law())]:
        row: Row = [f"{LAW_RANKS[0]} to {LAW_RANKS[-1]}", f"{LAW_SHOTS[0]} to {LAW_SHOTS[-1]}", Number(slopes, 3)]
        table = Table([Column("r"), Column("K"), Column("Log-log slope")], [Block([row])], ["With the true w_g and B."])
        findings.add_table("law", "Excess risk against sigma^2 r / K", table, show=True)
        findings.add_plot("law_plot", "Excess risk against sigma^2 r / K", _law)


def _methods(findings: Findings) -> Table:
    metrics = _metrics(findings)
    blocks = []
    for shift, heading in SHIFTS.items():
        rows: list[Row] = [
            [label, *(_figure(findings.of(method=method, shift=shift), key, digits) for key, _, _, digits in metrics)]
            for method, label in METHODS.items()
        ]
        blocks.append(Block(rows, heading))
    settings = findings.settings
    note = (
        f"K = {settings['shots']}, r = {settings['rank']}, {settings['rounds']} rounds. Percentiles are over clients."
    )
    return Table([Column("Method"), *(Column(name, better=way) for _, name, way, _ in metrics)], blocks, [note])


def _costs(findings: Findings) -> Table:
    def millijoules(record: StudyRecord, joules_per_byte: float) -> float:
        sent = (record.bytes_up + record.bytes_down) / record.figures["episodes"]
        return 1000 * energy(record.figures["flops"], sent, joules_per_byte)

    rows: list[Row] = []
    for method, label in list(METHODS.items())[:-1]:  # the oracle has no clients
        records = findings.of(method=method, shift="label")
        counts = [_per_episode(records, attrgetter(key)) for key in ("messages", "bytes_up", "bytes_down")]
        flops = Number([record.figures["flops"] / 1e6 for record in records], 3)
        energies = [Number([millijoules(record, price) for record in records], 3) for price in JOULES_PER_BYTE]
        rows.append([label, *counts, flops, *energies])
    columns = [Column(name, better=-1) for name in ("Uploads", "Bytes up", "Bytes down", "MFLOP")]
    columns += [Column(f"mJ at {price * 1e9:g} nJ/B", ("Energy proxy",), -1) for price in JOULES_PER_BYTE]
    note = (
        f"Bytes and FLOPs (matrix products, without the encoder) are measured. The energy proxy assumes "
        f"{JOULES_PER_FLOP * 1e12:g} pJ per FLOP, and each of three prices per byte."
    )
    return Table([Column("Method"), *columns], [Block(rows)], [note])


def _sweeps(findings: Findings) -> Table:
    (_, name, way, digits), (_, tail, _, _) = _metrics(findings)[:2]

    def row(case: Changes, reference: Changes) -> Row:
        records, before = findings.of(**case), {r.seed: r.figures["mean"] for r in findings.of(**reference)}
        changes = [record.figures["mean"] - before[record.seed] for record in records if record.seed in before]
        return [
            describe({key: value for key, value in case.items() if key not in ("method", "shift")}),
            _figure(records, "mean", digits),
            Number(changes, digits),
            _figure(records, "tail", digits),
            _per_episode(records, lambda record: record.bytes_up),
        ]

    blocks = [Block([row(c, cases[0]) for c in cases], heading) for heading, cases in sweeps(findings.settings).items()]
    columns = [Column("Case"), Column(name, better=way), Column("Change"), Column(tail, better=way), Column("Bytes up")]
    return Table(columns, blocks, ["Change is from the block's first row."])


def _curves(findings: Findings) -> Figure:
    figure, all_axes = panels(3, 1.9, legend_entries=2)
    groups = list(sweeps(findings.settings).items())
    for axes, key, (heading, cases) in zip(all_axes, ("shots", "rank", "rounds"), groups, strict=False):
        found = sorted((case[key], records) for case in cases if (records := findings.of(**case)))
        for index, (metric, label) in enumerate([("mean", "Mean"), _metrics(findings)[1][:2]]):
            draw_series(axes, [x for x, _ in found], [_figure(r, metric).mean for _, r in found], label, index)
        axes.set(xlabel=heading, ylabel=_metrics(findings)[0][1])
        if found:
            axes.set_xscale("log")
            axes.set_xticks([x for x, _ in found])
            axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    add_legend(figure)
    return figure


def _reliability(findings: Findings) -> Figure:
    figure, (axes,) = panels(1, 2.7, legend_entries=len(METHODS))
    axes.plot([0, 1], [0, 1], color="0.6", linewidth=0.6)
    for index, (method, label) in enumerate(METHODS.items()):
        if records := findings.of(method=method, shift="label"):
            counts, confidence, right = np.sum([record.figures["reliability"] for record in records], 0).T
            used = counts >= 0.005 * counts.sum()  # emptier bins are noise
            draw_series(axes, confidence[used] / counts[used], right[used] / counts[used], label, index)
    axes.set(xlabel="Confidence", ylabel="Accuracy")
    add_legend(figure)
    return figure


def _law_points(findings: Findings, seed: int) -> list[tuple[float, float]]:
    return [
        (findings.settings["deviation"] ** 2 * case["true_rank"] / case["shots"], record.figures["mean"])
        for case in law()
        for record in findings.of(**case)
        if record.seed == seed
    ]


def _law(findings: Findings) -> Figure:
    figure, (axes,) = panels(1, 2.3, legend_entries=len(LAW_RANKS))
    for index, rank in enumerate(LAW_RANKS):
        cases = [case for case in law() if case["true_rank"] == rank]
        predicted = [findings.settings["deviation"] ** 2 * rank / case["shots"] for case in cases]
        measured = [fmean(record.figures["mean"] for record in findings.of(**case)) for case in cases]
        axes.plot(predicted, predicted, color="0.6", linewidth=0.6)
        draw_series(axes, predicted, measured, f"r = {rank}", index, "")
    axes.set(xscale="log", yscale="log", xlabel="sigma^2 r / K", ylabel="Excess risk")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    add_legend(figure)
    return figure
