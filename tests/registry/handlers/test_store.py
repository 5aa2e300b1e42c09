import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from itertools import chain, repeat
from pathlib import Path

import grpc
import pytest

from lorafleet import Client, errors
from lorafleet.client.upload import open_push
from lorafleet.registry.catalog import stored_files
from lorafleet.registry.db import event_log
from lorafleet.registry.intake import registrar
from lorafleet.registry.intake.content_store import ContentStore
from lorafleet.scan.read import scan
from lorafleet.storage import Storage, parse_location
from lorafleet.v1 import registry_pb2 as pb
from tests.support.adapters import write_adapter
from tests.support.fleet import RegistryThread
from tests.support.hub import running_hub
from tests.support.listing import find
from tests.support.waiting import wait_until

WEIGHTS = "adapter_model.safetensors"


class DiskStore:
    def __init__(self, folder):
        self.uri = str(folder)

    def files(self):
        return sorted(str(path) for path in find(self.uri, "**/*") if path.is_file())

    def put(self, uri, data):
        Path(uri).parent.mkdir(parents=True, exist_ok=True)
        Path(uri).write_bytes(data)


class BucketStore:
    """It takes the whole bucket, which it shares with whatever a test puts there."""

    def __init__(self, s3):
        self.uri, self._s3 = f"s3://{s3.bucket}", s3

    def files(self):
        listing = self._s3.client.list_objects_v2(Bucket=self._s3.bucket).get("Contents", [])
        return sorted(f"{self.uri}/{entry['Key']}" for entry in listing)

    def put(self, uri, data):
        self._s3.client.put_object(Bucket=self._s3.bucket, Key=parse_location(uri).key, Body=data)


# The ledger is alike on both databases, and so two of the four pairs are enough.
@pytest.fixture
def store(request, registry_database, tmp_path):
    if registry_database.startswith("sqlite"):
        return DiskStore(tmp_path / "store")
    return BucketStore(request.getfixturevalue("s3"))


@pytest.fixture
def registry(registry_database, store, monkeypatch):
    # These tests collect by hand, and the registry's own sweep would race them.
    monkeypatch.setattr(ContentStore, "collect_freed", lambda _: None)
    with RegistryThread(registry_database, store=store.uri) as running:
        yield running


@pytest.fixture
def other_replica(registry_database, store):
    with (
        RegistryThread(registry_database, store=store.uri) as running,
        Client(running.address) as c,
    ):
        yield c


@pytest.fixture
def large(tmp_path):
    """More than one part of an S3 upload."""
    return write_adapter(tmp_path / "large", rank=64, width=4096, modules=5)


@pytest.fixture
def before_commit(monkeypatch):
    """Runs a function once, between the write of a copy and the commit of its version."""

    def install(action):
        write = Storage.write

        def write_then_act(storage, location, size, blocks):
            write(storage, location, size, blocks)
            if location.name == WEIGHTS:
                monkeypatch.setattr(Storage, "write", write)
                action()

        monkeypatch.setattr(Storage, "write", write_then_act)

    return install


def is_intact(version):
    return scan(Storage(), parse_location(version.uri)).digest == version.digest


def test_pushed_files_are_the_registered_bytes(client, store, large):
    (large / "README.md").write_text("---\nlicense: mit\n---\n")
    seen = []
    version = client.push("sql", large, progress=lambda *both: seen.append(both)).version
    assert version.digest == scan(Storage(), parse_location(str(large))).digest
    assert version.uri.startswith(f"{store.uri}/{version.digest.replace(':', '-')}")
    assert is_intact(version)
    assert (version.license, len(store.files())) == ("MIT", 2)
    assert (len(seen), seen[-1]) == (11, (version.size_bytes, version.size_bytes))


def test_same_content_is_stored_once(client, store, folder):
    first = client.register("a", folder, copy=True).version
    assert client.push("b", folder / WEIGHTS).version.uri == first.uri
    assert len(store.files()) == 2


def test_stored_version_outlives_its_source(client, store, folder):
    client.register("a", folder, copy=True)
    write_adapter(folder, seed=9)
    client.register("a", folder, copy=True)
    assert is_intact(client.rollback("a"))
    assert len(store.files()) == 4


def test_hub_source_is_always_copied(client, store, folder, monkeypatch):
    with running_hub(monkeypatch) as hub:
        hub.commit(folder)
        version = client.register("sql", "hf://org/repo").version
    assert version.uri in store.files()
    assert is_intact(version)


def test_refusal_or_dry_run_writes_nothing_to_the_store(client, store, folder, large):
    assert client.push("sql", folder, validate_only=True).created
    with pytest.raises(errors.StrengthError):
        client.push("sql", folder, max_strength=0.5)
    with pytest.raises(errors.IntegrityError, match="was expected"):
        client.register("sql", folder, copy=True, expected_digest="sha256:" + "0" * 64)
    with pytest.raises(errors.InvalidArgumentError, match="adapter name"):
        client.push("not a name", large)
    (folder / "adapter_config.json").unlink()
    with pytest.raises(errors.UnusableFileError, match=r"adapter_config\.json"):
        client.push("sql", folder)
    assert (store.files(), client.events()) == ([], [])


def test_source_that_changes_after_it_was_hashed_is_not_stored(client, store, folder, monkeypatch):
    def scan_then_overwrite(*arguments, **options):
        files = scan(*arguments, **options)
        write_adapter(folder, seed=9)
        return files

    monkeypatch.setattr(registrar, "scan", scan_then_overwrite)
    with pytest.raises(errors.ConflictError, match="changed after it was hashed"):
        client.register("sql", folder, copy=True)
    assert (store.files(), client.events(), client.collect_garbage()) == ([], [], [])


def test_interrupted_push_leaves_nothing(client, stub, store, folder, large):
    weights = (folder / WEIGHTS).read_bytes()
    config = (folder / "adapter_config.json").read_bytes()
    header = pb.PushHeader(
        registration={"name": "sql"}, weights_size_bytes=len(weights), config=config
    )
    opening, half = pb.PushAdapterRequest(header=header), pb.PushAdapterRequest(data=weights[:3000])
    for messages, cause in (
        ([half], "header"),
        ([opening, half], "ended"),
        ([opening, half, half], "more"),
    ):
        with pytest.raises(grpc.RpcError, match=cause):
            stub.PushAdapter(iter(messages))

    sent, cancelled = threading.Event(), threading.Event()

    def stalling():
        yield from (opening, half)
        sent.set()
        cancelled.wait()

    call = stub.PushAdapter.future(stalling())
    sent.wait()
    call.cancel()
    cancelled.set()
    with pytest.raises(errors.ConflictError, match="changed while it was read"):
        client.push("sql", large, progress=lambda *_: (large / WEIGHTS).write_bytes(b"x"))
    assert (store.files(), client.events()) == ([], [])


def test_push_interrupted_after_its_last_byte_leaves_nothing(
    client, stub, store, folder, before_commit, monkeypatch
):
    written, ended = threading.Event(), threading.Event()
    register = registrar.Registrar.register

    async def tell_of_the_end(*arguments):
        try:
            return await register(*arguments)
        finally:
            ended.set()

    monkeypatch.setattr(registrar.Registrar, "register", tell_of_the_end)
    before_commit(lambda: (written.set(), ended.wait(30)))
    with open_push(pb.RegisterAdapterRequest(name="sql"), folder, None) as push:
        call = stub.PushAdapter.future(push.messages())
        assert written.wait(30)
        call.cancel()
    wait_until(lambda: store.files() == [])
    assert client.events() == []


def test_push_of_unusable_files_is_refused_before_it_ends(stub):
    header = pb.PushHeader(registration={"name": "sql"}, weights_size_bytes=2**30)
    blocks = repeat(pb.PushAdapterRequest(data=b"not an adapter" * 100), 100_000)
    with pytest.raises(grpc.RpcError, match="not in the safetensors format"):
        stub.PushAdapter(chain([pb.PushAdapterRequest(header=header)], blocks))


def test_stalled_pushes_hold_up_no_other(client, stub, folder, monkeypatch):
    begun, silence = [], threading.Event()
    monkeypatch.setattr(registrar, "scan", lambda *a, **k: begun.append(a) or scan(*a, **k))

    def stalling():
        header = pb.PushHeader(registration={"name": "slow"}, weights_size_bytes=100)
        yield pb.PushAdapterRequest(header=header)
        silence.wait()

    calls = [stub.PushAdapter.future(stalling()) for _ in range(registrar.CONCURRENT_REGISTRATIONS)]
    try:
        wait_until(lambda: len(begun) == len(calls))
        assert is_intact(client.push("sql", folder).version)
    finally:
        silence.set()


def test_push_takes_the_write_lock_once(client, folder, monkeypatch):
    lockers, lock = [], event_log.LogWriter.__init__

    def note(*arguments):
        lockers.append(threading.current_thread().name)
        lock(*arguments)

    monkeypatch.setattr(event_log.LogWriter, "__init__", note)
    client.push("sql", folder)
    assert sum(name.startswith("lorafleet-register") for name in lockers) == 1


def test_push_whose_twin_is_freed_at_the_last_moment_writes_its_own_copy(
    client, other_replica, folder, monkeypatch
):
    twin, find_intact = client.push("a", folder).version, ContentStore._find_intact

    def find_then_lose(*arguments):
        monkeypatch.setattr(ContentStore, "_find_intact", find_intact)
        found = find_intact(*arguments)
        other_replica.push("b", folder)
        for name in "ab":
            other_replica.delete(name)
        other_replica.collect_garbage()
        return found

    monkeypatch.setattr(ContentStore, "_find_intact", find_then_lose)
    version = client.push("c", folder).version
    assert (version.uri != twin.uri, is_intact(version)) == (True, True)


def test_push_names_what_it_leaves_out_of_a_checkpoint(client, folder):
    for name in ("optimizer.pt", "non_lora_trainables.bin", "README.md", ".lock"):
        (folder / name).touch()
    left_out, trained = client.push("sql", folder).warnings
    assert left_out.endswith(": non_lora_trainables.bin, optimizer.pt")
    assert "('non_lora_trainables.bin'), and they are not applied" in trained


def test_pushing_again_repairs_a_damaged_copy(client, store, folder):
    damaged = client.push("sql", folder).version
    store.put(damaged.uri, bytes(damaged.size_bytes))
    repaired = client.push("sql", folder).version
    assert (repaired.number, is_intact(repaired)) == (1, True)
    assert [copy.uri for copy in client.collect_garbage()] == [damaged.uri]


def test_leaving_the_store_is_warned_of(client, folder):
    client.push("sql", folder)
    assert "not on the store" in client.register("sql", folder).warnings[-1]


def test_gc_removes_only_its_own_copies_that_nothing_refers_to(client, store, folder, tmp_path):
    gone = client.push("gone", folder).version
    shared = client.push("first", write_adapter(tmp_path / "shared", seed=1)).version
    client.register("second", shared.uri, alpha=3)
    client.revoke("second")
    # A user's files: inside a copy's folder, and named just as a copy is.
    store.put(gone.uri.replace(WEIGHTS, "notes.txt"), b"mine")
    look_alike = f"{store.uri}/{gone.digest.replace(':', '-')}-{'0' * 12}"
    for file in folder.iterdir():
        store.put(f"{look_alike}/{file.name}", file.read_bytes())
    client.register("mine", look_alike)
    for name in ("gone", "first", "mine"):
        client.delete(name)

    before = store.files()
    planned = client.collect_garbage(validate_only=True)
    assert ([copy.uri for copy in planned], store.files()) == ([gone.uri], before)
    assert client.collect_garbage() == planned
    removed = {gone.uri, gone.uri.replace(WEIGHTS, "adapter_config.json")}
    assert (set(before) - set(store.files()), client.collect_garbage()) == (removed, [])


def test_gc_leaves_another_stores_copies_alone(client, registry_database, folder, tmp_path):
    version = client.push("sql", folder).version
    client.delete("sql")
    with (
        RegistryThread(registry_database, store=tmp_path / "s") as other,
        Client(other.address) as c,
    ):
        assert c.collect_garbage() == []
    assert is_intact(version)


def test_gc_on_another_replica_spares_a_running_push(client, other_replica, folder, before_commit):
    collected = []
    before_commit(lambda: collected.append(other_replica.collect_garbage()))
    assert is_intact(client.push("sql", folder).version)
    assert collected == [[]]


def test_push_that_stalled_until_it_was_collected_fails_cleanly(
    client, other_replica, store, folder, before_commit, monkeypatch
):
    monkeypatch.setattr(stored_files, "HOLD", timedelta(0))
    before_commit(other_replica.collect_garbage)
    with pytest.raises(errors.ConflictError, match="removed these files"):
        client.push("sql", folder)
    assert (store.files(), client.events()) == ([], [])


def test_copy_collected_while_it_was_being_registered_is_refused(client, folder, monkeypatch):
    def scan_then_collect(*arguments, **options):
        files = scan(*arguments, **options)
        client.delete("a")
        client.collect_garbage()
        return files

    uri = client.push("a", folder).version.uri
    monkeypatch.setattr(registrar, "scan", scan_then_collect)
    with pytest.raises(errors.ConflictError, match="removed these files"):
        client.register("b", uri)


def test_gc_collects_what_a_crashed_registry_left(client, store, large, monkeypatch, request):
    def crash_near_the_end(self, storage, location, files, held):
        yield from [bytes(2**20)] * 9
        raise errors.UnavailableError("crashed")

    monkeypatch.setattr(stored_files, "HOLD", timedelta(0))
    monkeypatch.setattr(ContentStore, "_verified", crash_near_the_end)
    monkeypatch.setattr(ContentStore, "_remove_untaken", lambda *_: None)
    with pytest.raises(errors.UnavailableError):
        client.push("sql", large)
    assert store.files()
    [copy] = client.collect_garbage()
    assert store.files() == []
    if isinstance(store, BucketStore):
        s3, key = request.getfixturevalue("s3"), parse_location(copy.uri).key
        assert not s3.client.list_multipart_uploads(Bucket=s3.bucket, Prefix=key).get("Uploads")


def test_version_is_always_intact_under_racing_garbage_collection(client, other_replica, folder):
    def churn(name):
        intact = []
        while len(intact) < 5:
            with suppress(errors.ConflictError):
                version = client.push(name, folder).version
                other_replica.collect_garbage()
                intact.append(is_intact(version))
                client.delete(name)
                other_replica.collect_garbage()
        return intact

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(churn, "abc")) == [[True] * 5] * 3
