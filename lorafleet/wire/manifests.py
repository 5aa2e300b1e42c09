"""Manifests as messages, and back."""

import json
from dataclasses import dataclass

from lorafleet.v1 import manifest_pb2 as pb
from lorafleet.weights.bulk import make_values
from lorafleet.weights.features import CAPABILITIES, PLAIN_KINDS, lacking, unsupported
from lorafleet.weights.manifest import PLAIN, Chunks, Layout, Manifest, ModuleSpec, TensorSpec


@dataclass(frozen=True, slots=True)
class _ReceivedManifest(Manifest):
    layout_message: pb.Layout


def encode_manifest(manifest: Manifest) -> pb.Manifest:
    return pb.Manifest(
        file_size=manifest.chunks.file_size,
        chunk_size=manifest.chunks.chunk_size,
        chunk_blake3=manifest.chunks.hashes,
        config=manifest.config,
        layout=encode_layout(manifest.layout),
    )


def decode_manifest(message: pb.Manifest) -> Manifest:
    return _ReceivedManifest(
        Chunks(message.file_size, message.chunk_size, message.chunk_blake3),
        message.config if message.HasField("config") else None,
        decode_layout(message.layout),
        message.layout,
    )


def layout_message(manifest: Manifest) -> pb.Layout:
    """The message in which its layout came, if it did. Encoding a large one again takes a while."""
    if isinstance(manifest, _ReceivedManifest):
        return manifest.layout_message
    return encode_layout(manifest.layout)


def encode_layout(layout: Layout) -> pb.Layout:
    message = pb.Layout(
        dialect=layout.dialect,
        required_features=layout.required_features,
        component=layout.component,
    )
    for tensor in layout.tensors:
        message.tensors.add(**tensor._asdict())
    for tensor in layout.base_copies:
        message.base_copies.add(**tensor._asdict())
    for module in layout.modules:
        options = json.dumps(module.options, separators=(",", ":")) if module.options else ""
        message.modules.add(**module._asdict() | {"options": options})
    return message


def decode_layout(message: pb.Layout) -> Layout:
    """Raises `UnsupportedError` for what a newer release wrote and this one would misapply."""
    required = {*message.required_features, *(module.kind for module in message.modules)}
    if unknown := lacking(sorted(required - PLAIN_KINDS), CAPABILITIES):
        raise unsupported("the adapter", unknown, "this release")
    return Layout(
        message.dialect,
        tuple(make_values(_decode_tensor, message.tensors)),
        tuple(make_values(_decode_module, message.modules)),
        tuple(make_values(_decode_tensor, message.base_copies)),
        tuple(message.required_features),
        message.component,
    )


def _decode_module(m: pb.ModuleSpec) -> ModuleSpec:
    if plain := PLAIN.get(m.kind):
        return ModuleSpec(m.name, plain, m.a_key, m.b_key, m.rank, m.scale, m.transposed)
    tensors, options = dict(sorted(m.tensors.items())), json.loads(m.options or "{}")
    return ModuleSpec(
        m.name, m.kind, "", "", m.rank, m.scale, m.transposed, tensors, options, m.layer
    )


def _decode_tensor(t: pb.TensorSpec) -> TensorSpec:
    return TensorSpec(t.key, t.dtype, tuple(t.shape[:]), t.offset, t.size_bytes)
