"""The RPCs that take in files."""

from lorafleet.registry import license_names, request_fields
from lorafleet.registry.calls import Context, caller, unary
from lorafleet.registry.handlers.base import Handlers
from lorafleet.v1 import registry_pb2 as pb
from lorafleet.wire.catalog import encode_adapter, encode_version


class FileHandlers(Handlers):
    @unary
    async def RegisterAdapter(
        self, request: pb.RegisterAdapterRequest, context: Context
    ) -> pb.RegisterAdapterResponse:
        submission = request_fields.submission(request)
        given = submission.version_fields.license
        done = await self.registrar.register(submission, caller(context))
        await self.catch_up()
        return pb.RegisterAdapterResponse(
            adapter=encode_adapter(done.adapter),
            version=encode_version(done.version),
            warnings=(*done.warnings, *license_names.warnings(request.license, given or "")),
            created=done.created,
        )
