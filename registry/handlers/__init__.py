"""The handlers of the AdapterRegistry service, a module for each group of RPCs."""
