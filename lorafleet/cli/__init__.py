"""The lorafleet command."""

import io
import os
import sys


def main() -> None:
    # gRPC's own log repeats, less clearly, what our errors say. It reads this when it is imported.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a description can hold what the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    from lorafleet.cli.app import app

    app(prog_name="lorafleet")
