"""The arguments and options that several commands take."""

from typing import Annotated

import typer

Name = Annotated[str, typer.Argument(help="The adapter's name.", show_default=False)]
Ref = Annotated[
    str, typer.Argument(help="NAME, NAME:3, NAME:ALIAS or NAME@sha256:…", show_default=False)
]
Registry = Annotated[
    str, typer.Option(envvar="LORAFLEET_REGISTRY", metavar="HOST:PORT", help="The registry.")
]
Json = Annotated[bool, typer.Option("--json", envvar="LORAFLEET_JSON", help="Print JSON.")]
Worker = Annotated[str, typer.Option(help="Only this worker.", show_default=False)]
Pool = Annotated[str, typer.Option(help="Only the workers of this pool.", show_default=False)]
Labels = Annotated[
    list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="A label; may be repeated.")
]
DefaultStrength = Annotated[
    float | None, typer.Option(help="For requests that give none; 1 for a new adapter.")
]
MinStrength = Annotated[float | None, typer.Option(help="The lowest allowed; 0 for a new adapter.")]
MaxStrength = Annotated[float | None, typer.Option(help="The highest allowed; 2 for a new one.")]
DryRun = Annotated[
    bool,
    typer.Option("--dry-run", "--validate-only", help="Say what would happen; change nothing."),
]


def parse_labels(pairs: list[str] | None) -> dict[str, str] | None:
    if not pairs:
        return None
    labels = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise typer.BadParameter(f"write KEY=VALUE, not {pair!r}", param_hint="--label")
        labels[key] = value
    return labels
