"""Workers: what they report, where copies go, and why."""
