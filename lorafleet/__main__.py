"""Makes `python -m lorafleet` the same as `lorafleet`."""

from lorafleet.cli import main

main()
