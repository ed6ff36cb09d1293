"""The table of paired differences between one method and each of its rivals."""

from collections.abc import Sequence

from ffscil.reporting.names import METRIC_NAMES, backbone_names, variant_headings
from ffscil.reporting.render.table import Block, Column, Name, Number, Probability, Row, Table
from ffscil.reporting.sources.entry import Entry
from ffscil.reporting.statistics.intervals import (
    LEVEL,
    MOST_SEEDS,
    POWER,
    ROUNDING,
    PairedTest,
    paired_tests,
    seeds_needed,
)
from ffscil.reporting.tables.accuracy import average_cell, gap_cell, name_column
from ffscil.reporting.view import View
from ffscil.sweeps.experiment import Output

FIRST_SEEDS = 3  # with 2, the interval is 9 times the spread to each side
OURS_BETTER, RIVAL_BETTER, UNDECIDED = "ours better", "rival better", "undecided"
TOO_FEW, NO_SPREAD, EQUAL = "too few seeds", "no spread", "equal"
NOT_RUN, OURS_NOT_RUN = "not run", "ours not run"
MEANINGS = {
    UNDECIDED: "these seeds are too few to show a difference, which does not show that there is none. Seeds needed is "
    f"roughly how many in all would decide it with a chance of {POWER:.0%}, if the gap and its spread stay as measured",
    TOO_FEW: "a test needs at least 2 seeds that both rows have. Run both methods on the same "
    f"{FIRST_SEEDS} or more (--seeds), and this table will estimate how many would do",
    NO_SPREAD: "every seed gave the same gap, so its uncertainty is unknown and it is not tested. The seeds may not "
    "affect this figure",
    EQUAL: "both rows have the same figure on every shared seed, so there is nothing to test",
}
COLUMNS = [
    Column("Shared seeds"),
    Column("Avg"),
    Column("Gap"),
    Column("95% low"),
    Column("95% high"),
    Column("p"),
    Column("Holm p"),
    Column("Verdict"),
    Column("Seeds needed"),
]


def with_paired_outputs(outputs: Sequence[Output], label: str) -> list[Output]:
    """Follow each sessions, summary or fcil table with its paired differences, unless another output has them."""

    def subject(output: Output) -> tuple[frozenset[str], str, bool]:
        return frozenset(output.variants), output.metrics[0], output.compare

    covered = {subject(output) for output in outputs if output.kind == "paired"}
    names = {output.name.lower() for output in outputs}
    extended = []
    for output in outputs:
        extended.append(output)
        if output.kind not in ("sessions", "summary", "fcil"):
            continue
        name, metric = f"{output.name}_paired", output.metrics[0]
        while name.lower() in names:
            name += "_"
        changes = {
            "name": name,
            "kind": "paired",
            "title": f"{label} against each baseline, paired by seed: {METRIC_NAMES[metric].lower()}",
            "metrics": [metric],
            "published": [],
            "compare": output.compare and output.kind == "sessions",  # in a summary, variants never compete
        }
        paired = output.model_copy(update=changes)
        if subject(paired) not in covered:
            covered.add(subject(paired))
            names.add(name.lower())
            extended.append(paired)
    return extended


def _verdict(gaps: Sequence[float], test: PairedTest | None, metric: str) -> str:
    if len(gaps) < 2:
        return TOO_FEW
    if test is None:
        return EQUAL if abs(gaps[0]) < ROUNDING else NO_SPREAD
    if not test.is_decided:
        return UNDECIDED
    is_ours_better = sum(gaps) < 0 if metric == "novel_loss" else sum(gaps) > 0
    return OURS_BETTER if is_ours_better else RIVAL_BETTER


def _seeds_advice(verdict: str, gap: Number, tested: int) -> str:
    if verdict == TOO_FEW:
        return f"{FIRST_SEEDS} or more"
    if verdict != UNDECIDED:
        return ""
    if needed := seeds_needed(gap.values, tested, gap.sampling):
        return f"about {needed}"
    return "more test images" if gap.sampling else f"over {MOST_SEEDS}"


def _test_cells(test: PairedTest | None) -> Row:
    if test is None:
        return [Number(), Number(), Number(), Number()]
    return [Number([test.low]), Number([test.high]), Probability([test.p]), Probability([test.corrected_p])]


def _block(view: View, group: Sequence[Entry], heading: str) -> Block:
    """List the baselines, which are one family of tests, and then ours."""
    ours = view.reference_among(group)
    rivals = [entry for entry in group if entry is not ours]
    gaps = [gap_cell(view.rows(rival), view.rows(ours)) for rival in rivals]
    tests = paired_tests(dict(enumerate(gap.values for gap in gaps)), dict(enumerate(gap.sampling for gap in gaps)))

    def leading(entry: Entry, seeds: int) -> Row:
        return [view.name(entry), Number([seeds], 0), average_cell(view.rows(entry))]

    rows: list[Row] = []
    for position, (rival, own) in enumerate(zip(rivals, gaps, strict=True)):
        test = tests.get(position)
        if view.rows(rival) and view.rows(ours):
            verdict = _verdict(own.values, test, view.metric)
        else:
            verdict = OURS_NOT_RUN if view.rows(rival) else NOT_RUN
        advice = _seeds_advice(verdict, own, len(tests))
        rows.append([*leading(rival, len(own.values)), own, *_test_cells(test), verdict, advice])
    if ours:
        rows.append([*leading(ours, len(view.rows(ours))), Number(), *_test_cells(None), "ours", ""])
    entries = [*rivals, ours] if ours else rivals
    backbones = backbone_names(entries) if view.output.by_backbone else ()
    return Block(rows, heading, checks=view.checks(entries), backbones=backbones)


def _notes(blocks: Sequence[Block]) -> list[str]:
    verdicts = {row[-2] for block in blocks for row in block.rows if isinstance(row[-2], str)}
    tested = sorted(
        {sum(row[-2] in (OURS_BETTER, RIVAL_BETTER, UNDECIDED) for row in block.rows) for block in blocks} - {0}
    )
    notes = []
    if tested:
        count = str(tested[0]) if len(tested) == 1 else f"{tested[0]} to {tested[-1]}"
        where = " in one setting" if len(blocks) > 1 else ""
        notes.append(
            "The interval and p are those of a two-sided paired t test, for each rival alone. Holm p is corrected for "
            f"the number of rivals tested{where} ({count}), and a row is called better only if it is under {LEVEL}."
        )
    if tested and any(isinstance(cell, Number) and cell.sampling for b in blocks for row in b.rows for cell in row):
        notes.append("The test also counts the sampling error of the test images, which more seeds do not shrink.")
    return notes + [f"{verdict}: {meaning}." for verdict, meaning in MEANINGS.items() if verdict in verdicts]


def paired_table(view: View) -> Table:
    """Make a block for each metric and each group of rivals."""
    groups, blocks = view.rival_groups(), []
    for metric in view.output.metrics:
        of_metric = view.of_metric(metric)
        for group in groups:
            heading = [METRIC_NAMES[metric]] if len(view.output.metrics) > 1 else []
            if len(groups) > 1:
                heading += variant_headings(group)
            blocks.append(_block(of_metric, group, Name.joined(heading)))
    key = ["p: two-sided t test, paired by seed. Holm p is corrected for the number of tests."]
    return Table([name_column(view.output.compare), *COLUMNS], blocks, _notes(blocks), key=key)
