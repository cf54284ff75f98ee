"""A map's progress bar, in a terminal or a notebook."""

from __future__ import annotations

import contextlib
import html
import sys
from collections.abc import Callable, Iterator

from gpupool.util.terminal import printable


def _notebook_bar(name: str, total: int) -> Callable[[int], None]:
    """Show a bar below the cell, and return what tells it how many are done.

    rich's own would need ipywidgets, and would turn each line that the jobs print into a display of its own.
    """
    from IPython.display import display

    def picture(done: int) -> dict[str, str]:
        bar = f'<progress value="{done}" max="{total}"></progress>'
        return {"text/plain": f"{name} {done}/{total}", "text/html": f"{html.escape(name)} {bar} {done}/{total}"}

    shown = display(picture(0), raw=True, display_id=True)
    percent = 0

    def show(done: int) -> None:
        nonlocal percent
        # Once for each percent, since a notebook's server stops passing on a flood of messages.
        if 100 * done // total > percent:
            percent = 100 * done // total
            shown.update(picture(done), raw=True)

    return show


@contextlib.contextmanager
def progress_bar(name: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a bar, and give what tells it how many are done."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    name = printable(name)
    console = Console(file=sys.stderr)
    if console.is_jupyter:
        yield _notebook_bar(name, total)
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, refresh_per_second=4) as progress:
        task = progress.add_task(name.replace("[", r"\["), total=total)
        yield lambda done: progress.update(task, completed=done)
