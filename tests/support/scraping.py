"""Reading a process's HTTP port as Prometheus and a probe do."""

from http.client import HTTPConnection, HTTPSConnection

from prometheus_client.parser import text_string_to_metric_families


def get(address, path, method="GET", headers=None, tls=None):
    """The status and the body."""
    if tls:
        connection = HTTPSConnection(address, timeout=30, context=tls)
    else:
        connection = HTTPConnection(address, timeout=30)
    try:
        connection.request(method, path, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


class Scrape:
    """`scrape("requests_total", tier="host")` sums the samples that match, and needs one."""

    def __init__(self, address, program):
        status, self.text = get(address, "/metrics")
        assert status == 200, self.text
        self.samples = [s for f in text_string_to_metric_families(self.text) for s in f.samples]
        self._prefix = f"lorafleet_{program}_"

    def __call__(self, name, **labels):
        found = [s for s in self._named(name) if labels.items() <= s.labels.items()]
        assert found, f"no {name} {labels} in\n{self.text}"
        return sum(sample.value for sample in found)

    def by(self, name, label):
        """The values that are not zero."""
        return {s.labels[label]: s.value for s in self._named(name) if s.value}

    def _named(self, name):
        return [sample for sample in self.samples if sample.name == self._prefix + name]
