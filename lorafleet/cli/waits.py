"""What the commands that wait for workers share."""

from typing import Annotated

import typer

from lorafleet.cli import output
from lorafleet.explanations import Phase, Progress
from lorafleet.waiting import OnProgress

Timeout = Annotated[
    float, typer.Option(min=0.001, max=86400, metavar="SECONDS", help="How long to wait.")
]
Warm = Annotated[
    bool, typer.Option("--warm", help="First load it wherever the old version is held.")
]


def show_progress() -> OnProgress:
    """A line on stderr for each step, which reads as well in a CI log as on a terminal."""
    last = ""

    def show(progress: Progress) -> None:
        nonlocal last
        line = progress.summary
        if progress.phase is Phase.UNDER_WAY and progress.obstacles:
            named = [f"{s.worker} ({s.verdict.words})" for s in progress.obstacles[:3]]
            line += f"; not yet: {', '.join(named)}{', …' * (len(progress.obstacles) > 3)}"
        if line != last and progress.phase is not Phase.STUCK:  # the error says that
            output.note(line)
        last = line
        if progress.phase is Phase.DONE:
            output.warn(f"passed over {standing}" for standing in progress.obstacles)

    return show
