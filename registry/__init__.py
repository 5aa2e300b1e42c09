"""The registry service: the catalog, its event log and the view of the fleet."""
