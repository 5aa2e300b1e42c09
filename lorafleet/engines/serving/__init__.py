"""What the engines share that load adapters from folders, into slots of their own."""
