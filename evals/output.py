"""What the evals show and write alike: one table, one style of plot, and one way to write a file."""

import importlib.util
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from rich import box
from rich.table import Table
from rich.text import Text

from turnbudget.harness.display import one_line
from turnbudget.harness.errors import InvalidInput

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_FORMATS = (".svg", ".png", ".pdf")
# Okabe and Ito's colours, which colour-blind readers can tell apart. More lines are hard to follow.
LINES = [
    {"color": colour, "marker": marker, "markerfacecolor": "none"}
    for colour, marker in zip(
        ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"), "osD^vP", strict=True
    )
]
REFERENCE_LINE = {"color": "black", "linestyle": "--", "linewidth": 1.2}


def table(subject: str, headings: Iterable[str], rows: Mapping[str, Iterable[str]]) -> Table:
    """The figures of each row, after its name in a column that is headed `subject`."""
    made = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    made.add_column(subject, overflow="fold")
    for heading in headings:
        made.add_column(Text("\n").join(map(one_line, heading.split("\n"))), justify="right", no_wrap=True)
    for name, figures in rows.items():
        made.add_row(one_line(name), *figures)
    return made


def interval(bounds: tuple[float, float]) -> str:
    return "-".join(f"{bound * 100:.0f}" for bound in bounds)


def check_destination(path: Path, what: str, *, overwrite: bool = True) -> None:
    """Makes the folder for a file. Refuses, before any work is done, a path that must not be written."""
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{path} is not a regular file: give the {what} a file name")
    if path.exists() and not overwrite:
        raise InvalidInput(f"{path} already exists: choose another name, or pass --overwrite")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InvalidInput(f"cannot write in {path.parent}")


def write_whole(data: bytes, path: Path, *, overwrite: bool = True) -> None:
    """A full disk must not leave half a file, least of all in place of a whole one."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        if not overwrite:
            path.touch(exist_ok=False)  # of two runs that finish together, only one gets the name
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in PLOT_FORMATS:
        raise InvalidInput(f"{path}: a plot's name must end in one of {', '.join(PLOT_FORMATS)}")
    if not importlib.util.find_spec("matplotlib"):
        raise InvalidInput("a plot needs matplotlib: install the 'plot' extra")
    check_destination(path, "plot")


@contextmanager
def plotting(path: Path, size: tuple[float, float], note: str) -> Iterator["Figure"]:
    """A figure to draw on, which then gets a legend of its labelled lines and the note, and is saved."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Text stays text: an SVG can be searched, and a $ in a policy's arguments is not mathematics.
    with rc_context(
        {"svg.fonttype": "none", "pdf.fonttype": 42, "text.parse_math": False, "date.converter": "concise"}
    ):
        figure = Figure(figsize=size, layout="constrained")
        yield figure
        legend: dict[str, Any] = {}
        for axes in figure.axes:
            axes.grid(color="#EEEEEE")
            axes.set_axisbelow(True)
            axes.spines[["top", "right"]].set_visible(False)
            legend |= {label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        figure.legend(legend.values(), legend, loc="outside right center", frameon=False)
        figure.supxlabel(note, fontsize="small", color="#555555")
        figure.savefig(drawn := io.BytesIO(), format=path.suffix[1:].lower(), dpi=120)
    write_whole(drawn.getvalue(), path)


def print_json(report: BaseModel) -> None:
    print(json.dumps(report.model_dump(mode="json"), indent=2))  # in ASCII, which no terminal obeys
