"""Takes a submission from its URI to a committed version."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from lorafleet.catalog import Registration
from lorafleet.registry.catalog_store import CatalogStore
from lorafleet.registry.registration import Submission
from lorafleet.registry.sources import SourceRules
from lorafleet.scan import scan
from lorafleet.storage import Storage, parse_location
from lorafleet.wire.manifests import encode_manifest

CONCURRENT_REGISTRATIONS = 4


class Registrar:
    def __init__(self, store: CatalogStore, rules: SourceRules) -> None:
        self._store = store
        self._rules = rules
        self._storage = Storage()
        # Threads of their own, so that large files and slow buckets hold up no other call.
        self._threads = ThreadPoolExecutor(CONCURRENT_REGISTRATIONS, "lorafleet-register")

    async def register(self, submission: Submission, actor: str) -> Registration:
        return await asyncio.wrap_future(self._threads.submit(self._register, submission, actor))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _register(self, submission: Submission, actor: str) -> Registration:
        location = parse_location(submission.uri)
        # A retry is answered without reading the files, which may have changed or gone.
        if submission.request_id and (earlier := self._store.earlier_answer(submission)):
            return earlier
        files = scan(self._storage, location, alpha=submission.alpha, permit=self._rules.permit)
        manifest = encode_manifest(files.manifest).SerializeToString()
        return self._store.register(submission, files, manifest, actor)
