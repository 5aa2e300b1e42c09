"""Offers and recipes as the sidecar's messages, and back."""

from dataclasses import asdict

from lorafleet.derived import DerivedTensor
from lorafleet.offers import Offer
from lorafleet.v1 import sidecar_pb2 as pb


def encode_offer(offer: Offer) -> pb.Offer:
    return pb.Offer(**asdict(offer))


def decode_offer(message: pb.Offer) -> Offer:
    return Offer(
        name=message.name,
        default_strength=message.default_strength,
        min_strength=message.min_strength,
        max_strength=message.max_strength,
        description=message.description,
        license=message.license,
        source_url=message.source_url,
        base_model=message.base_model,
        rank=message.rank,
        version=message.version if message.HasField("version") else None,
        versions=tuple(message.versions),
        aliases=dict(message.aliases),
    )


def encode_derived(tensor: DerivedTensor) -> pb.DerivedTensor:
    return pb.DerivedTensor(**tensor._asdict())


def decode_derived(message: pb.DerivedTensor) -> DerivedTensor:
    shape = tuple(message.shape) or None
    return DerivedTensor(message.key, message.source, message.factor, shape, message.transpose)
