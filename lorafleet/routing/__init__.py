"""Choosing a worker for each request, in a gateway. `lorafleet.Router` is the way in."""
