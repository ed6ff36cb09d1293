"""A t-SNE picture of the features of base and novel classes, with a panel for each method."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from ffscil.io.console import some_of
from ffscil.reporting.figures.style import COLOURS, TALLEST, add_legend, small_panels
from ffscil.reporting.sources.run_files import ClassFeatures

PERPLEXITY = 30  # scikit-learn's default, which is lowered where there are few images
MARKERS = "os^Dv"  # hollow for the base classes and filled for the novel ones, so that grey print tells them apart

Panels = Mapping[str, ClassFeatures]  # by title


def _in_plane(features: ClassFeatures) -> list[np.ndarray]:
    """Give each class's points."""
    from sklearn.manifold import TSNE

    classes = list(features.by_label.values())
    rows = np.concatenate(classes)
    tsne = TSNE(perplexity=min(PERPLEXITY, len(rows) / 4), metric="cosine", init="random", random_state=0)
    return np.split(tsne.fit_transform(rows), np.cumsum([len(one) for one in classes[:-1]]))


def _class_names(features: ClassFeatures) -> list[str]:
    return [features.record.shape.class_names[label] for label in features.by_label]


def tsne_figure(panels: Panels) -> Figure:
    figure, all_axes = small_panels(list(panels), "", "")  # the legend takes the place of a shared name
    have_same_classes = len({tuple(_class_names(features)) for features in panels.values()}) == 1
    for axes, features in zip(all_axes, panels.values(), strict=True):
        shown = {"base": 0, "novel": 0}
        for label, name, points in zip(features.by_label, _class_names(features), _in_plane(features), strict=True):
            kind = "base" if label < features.record.shape.tasks[0].stop else "novel"
            place, shown[kind] = shown[kind], shown[kind] + 1
            colour = COLOURS[place + len(MARKERS) * (kind == "novel")]
            axes.plot(
                *points.T,
                gid=f"{name} ({kind})" if have_same_classes else f"{kind} class {place + 1}",
                linestyle="none",
                marker=MARKERS[place],
                markersize=3,
                markeredgewidth=0.5,
                color=colour,
                markerfacecolor="none" if kind == "base" else colour,
            )
        axes.set(xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2")
        axes.label_outer()
    add_legend(figure)
    figure.set_figheight(min(figure.get_figheight(), TALLEST))
    return figure


def tsne_caption(panels: Panels) -> str:
    seeds = " or ".join(dict.fromkeys(str(features.record.seed) for features in panels.values()))
    sentences = [f"The method is {next(iter(panels))}."] if len(panels) == 1 else []
    sentences.append(
        f"Each point is a test image's feature after the last task, in the run of seed {seeds}. Hollow marks are base "
        "classes and filled marks novel ones, both taken at even steps through the class order."
    )
    if plain := [title for title, features in panels.items() if not features.are_own]:
        sentences.append(f"For {some_of(plain)} they are the features of the backbone before any training.")
    return " ".join(sentences)
