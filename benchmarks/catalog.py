"""Measures the registry with a large catalog and with a large file. Exits 1 on a missed target."""

import argparse
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import grpc
import numpy

from benchmarks.measuring import interleaved, timed
from benchmarks.registries import digest_of, entry, fill, megabytes, name_of, write_adapter
from lorafleet import Client
from lorafleet.v1 import registry_pb2 as pb
from lorafleet.v1.registry_pb2_grpc import AdapterRegistryStub
from tests.support import services
from tests.support.environment import isolated_environment
from tests.support.processes import Replica

SMALL, LARGE = 1_000, 100_000
MOST_SLOWDOWN = 2.0
MOST_GROWTH_MB = 150
PAGE = 20
#: The adapter that has half of all versions. The others have five each.
DEEP = "deep"


def large_catalog(kind: str, folder: Path) -> bool:
    """Prints what each call costs with many versions, beside few. Returns whether targets held."""
    calls = {}
    with ExitStack() as stack:
        postgres = stack.enter_context(services.postgres_server()) if kind == "postgres" else None
        for size in (SMALL, LARGE):
            url = f"sqlite:///{folder}/{size}.db"
            url = stack.enter_context(postgres.database()) if postgres else url
            _fill(url, size)
            registry = stack.enter_context(Replica(folder, "--database", url)).ready()
            channel = stack.enter_context(grpc.insecure_channel(registry.address))
            calls[size] = _calls(AdapterRegistryStub(channel), size)
        print(f"\n| {kind} | {SMALL:,} versions | {LARGE:,} | ratio |\n|---|--:|--:|--:|")
        held = True
        for what in calls[SMALL]:
            runs = {str(size): partial(timed, calls[size][what]) for size in calls}
            few, many = interleaved(runs, rounds=100).values()
            missed = many / few > MOST_SLOWDOWN
            held &= not missed
            ratio = f"{many / few:.2f}" + " **missed**" * missed
            print(f"| {what} | {few * 1e3:.2f} ms | {many * 1e3:.2f} ms | {ratio} |", flush=True)
        print(f"| registry's memory | | {megabytes(registry.pid, 'VmRSS'):.0f} MB | |")
    return held


def large_file(folder: Path) -> bool:
    """Prints what taking in 1 GB does to the registry. Returns whether its memory stayed low."""
    tiny, large = write_adapter(folder / "tiny", 1), write_adapter(folder / "large", 240)
    print("\n| 1 GB by | takes | memory grows | get: idle p50 | p50 | p99 | max |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    held = True
    with services.s3_server(allow_moto=False) as s3, mock.patch.dict(os.environ, s3.environment):
        bucket = s3.new_bucket()
        uris = {source: bucket.upload(source, source.name) for source in (tiny, large)}
        ways: dict[str, Callable[[Client, Path], object]] = {
            "register, from disk": lambda client, path: client.register("a", path),
            "register, from S3": lambda client, path: client.register("a", uris[path]),
            "copy, S3 to S3": lambda client, path: client.register("a", uris[path], copy=True),
            "push, to S3": lambda client, path: client.push("a", path),
        }
        for number, (what, way) in enumerate(ways.items()):
            options = "--data-dir", folder / str(number), "--store", f"s3://{bucket.bucket}/store"
            with (
                Replica(folder, *options) as registry,
                Client(registry.ready().address) as publisher,
                Client(registry.address) as reader,
                ThreadPoolExecutor(1) as thread,
            ):
                way(publisher, tiny)
                get = partial(timed, partial(reader.get, "a"))
                idle = statistics.median(get() for _ in range(300))
                before, busy = megabytes(registry.pid, "VmRSS"), []
                running = thread.submit(timed, partial(way, publisher, large))
                while not running.done():
                    busy.append(get())
                growth = megabytes(registry.pid, "VmHWM") - before
                held &= growth < MOST_GROWTH_MB
                waits = idle, *numpy.percentile(busy, [50, 99, 100])
                cells = [what, f"{running.result():.1f} s", f"{growth:.0f} MB"]
                cells += [f"{wait * 1e3:.1f} ms" for wait in waits]
                print(f"| {' | '.join(cells)} |", flush=True)
                publisher.delete("a")
                publisher.collect_garbage()
    return held


def _calls(stub: AdapterRegistryStub, size: int) -> dict[str, Callable[[], object]]:
    names, choose = [name_of(index) for index in range(size // 10)], random.Random(0).choice

    def page(method: Any, request: Any, skip: int = 0) -> Callable[[], object]:
        while skip:
            request.page_size = min(skip, 1000)
            request.page_token, skip = method(request).next_page_token, skip - request.page_size
        request.page_size = PAGE
        # A filter can leave pages empty. The dearest is the one that also has results.
        while (reply := method(request)).ListFields()[0][0].name == "next_page_token":
            request.page_token = reply.next_page_token
        return partial(method, request)

    def adapters(skip: int = 0, **filters: Any) -> Callable[[], object]:
        return page(stub.ListAdapters, pb.ListAdaptersRequest(**filters), skip)

    by_digest = pb.ResolveAdapterRequest(ref=f"{DEEP}@{digest_of(DEEP, size // 2)}")
    return {
        "get": lambda: stub.GetAdapter(pb.GetAdapterRequest(name=choose(names))),
        "get, the deep adapter": partial(stub.GetAdapter, pb.GetAdapterRequest(name=DEEP)),
        "resolve": lambda: stub.ResolveAdapter(pb.ResolveAdapterRequest(ref=choose(names))),
        "resolve, by digest": partial(stub.ResolveAdapter, by_digest),
        "adapters, first page": adapters(),
        "adapters, last page": adapters(len(names) - PAGE),
        "adapters, by a common licence": adapters(license="MIT"),
        "adapters, by a rare label": adapters(labels={"rare": "yes"}),
        "adapters, by a common and a rare label": adapters(labels={"all": "1", "rare": "yes"}),
        "adapters, by common text": adapters(text="answers"),
        "adapters, by rare text": adapters(text="seldom"),
        "versions, last page": page(
            stub.ListVersions, pb.ListVersionsRequest(name=DEEP), size // 2 - PAGE
        ),
        "events, last page": page(stub.ListEvents, pb.ListEventsRequest(), size - PAGE),
    }


def _fill(url: str, size: int) -> None:
    count = size // 10
    # The rare ones come last, which is the worst place for a scan.
    entries = [entry(name_of(i), 5, rare=i >= count - PAGE) for i in range(count)]
    fill(url, [*entries, entry(DEEP, size // 2)])


def main() -> int:
    parts = {
        "sqlite": partial(large_catalog, "sqlite"),
        "postgres": partial(large_catalog, "postgres"),
        "file": large_file,
    }
    parser = argparse.ArgumentParser("python -m benchmarks.catalog", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    names = parser.parse_args().only
    with isolated_environment(), tempfile.TemporaryDirectory(prefix="lorafleet-bench-") as folder:
        held = [parts[name](Path(folder)) for name in names]
    return not all(held)


if __name__ == "__main__":
    sys.exit(main())
