import getpass
from contextlib import closing
from itertools import islice

import pytest

from lorafleet import Client, errors
from lorafleet.v1 import registry_pb2 as pb
from tests.support.fleet import RegistryThread


def test_each_write_says_who_changed_what(client, publish):
    publish("sql")
    client.update("sql", max_strength=3)
    client.set_alias("sql", "prod", 1)
    client.pin("sql:prod", pool="a")
    client.unpin("sql:prod")
    client.revoke("sql:1", "bad")
    client.delete("sql")
    events = client.events()
    assert [(event.revision, event.kind) for event in events] == [
        (1, "version.registered"),
        (2, "adapter.updated"),
        (3, "alias.set"),
        (4, "pin.added"),
        (5, "pin.removed"),
        (6, "version.revoked"),
        (7, "adapter.deleted"),
    ]
    assert {event.actor for event in events} == {f"{getpass.getuser()} (127.0.0.1)"}
    assert events[2].details == {"alias": "prod", "version": "1", "previous": "0"}


def test_events_are_filtered_and_paged(stub, publish):
    for name in "ababa":
        publish(name)
    request = pb.ListEventsRequest(name="a", after_revision=1, page_size=1)
    first = stub.ListEvents(request)
    request.page_token = first.next_page_token
    second = stub.ListEvents(request)
    assert [event.revision for event in (*first.events, *second.events)] == [3, 5]
    assert not second.next_page_token


def test_watcher_resumes_on_another_replica_without_a_gap(client, publish, registry_database):
    publish("a")
    with closing(client.watch()) as watch:
        assert next(watch).revision == 1
        publish("b")
        assert next(watch).revision == 2
    publish("c")
    with RegistryThread(registry_database) as second, Client(second.address) as other:
        watch = other.watch(after_revision=2)
        assert next(watch).name == "c"
        publish("d")
        publish("e")
        assert [event.revision for event in islice(watch, 2)] == [4, 5]


def test_watcher_is_told_when_the_registry_goes(client, registry, publish):
    publish("a")
    watch = client.watch()
    next(watch)
    registry.stop()
    with pytest.raises(errors.UnavailableError, match=registry.address):
        next(watch)
