"""The files that join a report's tables and figures into a paper: the figures' floats, the appendix and paper.tex."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ffscil.io.plain_text import markdown_text
from ffscil.reporting.render.latex_text import citation, escape, flowing, label, unnumbered
from ffscil.reporting.render.table import Name

APPENDIX_TITLE = "Experimental setup"
WIDEST_COLUMN_FIGURE = 3.5  # inches
PAPER = r"""\documentclass[10pt,twocolumn]{article}
\usepackage{booktabs,graphicx,amssymb}
\graphicspath{{./}{released/}}
\begin{document}
"""


@dataclass(frozen=True)
class Paragraph:
    text: str
    lead: str = ""  # what it is about, in bold before the text; a `Name` brings its citations


@dataclass(frozen=True)
class Section:
    """One part of the appendix."""

    heading: str
    paragraphs: Sequence[Paragraph]


def figure_float(name: str, title: str, caption: str, inches: float) -> str:
    """Include a figure at the size that it was drawn at, unless the line is shorter."""
    kind = "figure" if inches <= WIDEST_COLUMN_FIGURE else "figure*"
    width = rf"\ifdim{inches:g}in>\linewidth\linewidth\else{inches:g}in\fi"
    lines = [
        rf"\begin{{{kind}}}[!tbp]",
        r"\sloppy\centering",
        rf"\includegraphics[width={width},height=.88\textheight,keepaspectratio]{{{name}.pdf}}",
        rf"\caption{{{flowing(f'{unnumbered(title)}. {caption}')}}}",
        rf"\label{{{label('fig', name)}}}",
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def appendix_as_latex(sections: Sequence[Section], title: str, citations: bool) -> str:
    key = label("sec", f"setup-{title.partition(',')[0]}")
    lines = [rf"\section{{{APPENDIX_TITLE}}}\label{{{key}}}"]
    lines.append(r"{\small\raggedright\parskip=3pt\providecommand{\citep}{\cite}")
    for section in sections:
        lines.append(rf"\subsection{{{escape(section.heading)}}}")
        for paragraph in section.paragraphs:
            if name := Name.of(paragraph.lead):
                cited = f" {citation(name)}" if citations and name.cites else ""
                lines.append(rf"\textbf{{{flowing(name.in_paper)}}}{cited}.")
            lines += [flowing(paragraph.text), ""]
    return "\n".join([*lines, "}"]) + "\n"


def appendix_as_markdown(sections: Sequence[Section]) -> str:
    parts = [f"# {APPENDIX_TITLE}"]
    for section in sections:
        parts.append(f"## {markdown_text(section.heading)}")
        for paragraph in section.paragraphs:
            lead = f"**{markdown_text(Name.of(paragraph.lead).in_paper)}.** " if paragraph.lead else ""
            parts.append(lead + markdown_text(paragraph.text))
    return "\n\n".join(parts) + "\n"


def whole_paper(title: str, labels: Mapping[str, str], has_citations: bool) -> str:
    """Show floats in a two-column paper, after a list of their files. `labels` has the label of each file's float."""
    lines = [PAPER + rf"\section*{{{escape(title)}}}", r"{\raggedright\small"]
    for path, key in labels.items():
        kind = "Table" if key.startswith("tab:") else "Figure"
        lines.append(rf"{kind}~\ref{{{key}}}, page~\pageref{{{key}}}: \texttt{{{flowing(path)}}}\par")
    lines.append("}")
    for count, path in enumerate(labels, 1):
        lines.append(rf"\input{{{path}}}")
        if count % 8 == 0:  # LaTeX holds back only so many floats
            lines.append(r"\clearpage")
    lines += [r"\clearpage", r"\appendix", r"\input{setup.tex}"]
    if has_citations:
        lines += [r"\bibliographystyle{plain}", r"\bibliography{references}"]
    return "\n".join([*lines, r"\end{document}"]) + "\n"
