"""The lorafleet command."""

import os


def main() -> None:
    # gRPC's own log repeats, less clearly, what our errors say. It reads this when it is imported.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from lorafleet.cli.app import app

    app(prog_name="lorafleet")
