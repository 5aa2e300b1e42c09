"""The read-only web pages, and the HTTP server that they share with the metrics."""
