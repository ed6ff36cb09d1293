"""The table of what add-ons cost in accuracy and save in bytes."""

from ffscil.reporting.names import row_name, variant_label
from ffscil.reporting.render.table import ADD_ON, Block, Column, Name, Number, Row, Table
from ffscil.reporting.sources.entry import Entry, uploaded_bytes
from ffscil.reporting.tables.accuracy import average_cell, session_cells
from ffscil.reporting.view import View


def add_ons_table(view: View) -> Table:
    """Make a block for each method, whose first row is the one that the others are measured from."""

    def row(entry: Entry, first: Entry) -> Row:
        rows, label = view.rows(entry), variant_label(entry)
        marks = row_name(label, [entry], view.entries).marks
        sessions = session_cells(rows, max(map(len, rows.values()), default=1))
        return [
            Name(label, latex=label.latex, marks=marks.replace(ADD_ON, "")),  # every row names its add-on
            sessions[0],
            sessions[-1],
            average_cell(rows),
            "" if entry is first else average_cell(rows).minus(average_cell(view.rows(first))),
            Number.by_seed(entry.by_seed(lambda record: uploaded_bytes(record) / 1e6), digits=3),
        ]

    blocks = [
        Block(
            [row(entry, entries[0]) for entry in entries],
            view.method_name(entries),
            ranked=False,
            checks=view.checks(entries),
            seeds=view.seeds(entries),
        )
        for entries in view.by_method()
    ]
    accuracy = [Column(heading, ("Accuracy (%)",)) for heading in ("First", "Last", "Avg", "Change")]
    key = "Change: Avg minus that of the block's first row."
    note = (
        "First and Last are sessions. Change is Avg minus that of the method's first row, seed by seed. Uploads are "
        "those of all clients in the whole run, as encoded."
    )
    return Table([Column("Add-on"), *accuracy, Column("Uploads (MB)")], blocks, [note], key=[key])
