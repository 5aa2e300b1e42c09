"""The event log, and each replica's copy of the catalog that follows it."""
