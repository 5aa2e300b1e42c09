"""Times as protobuf timestamps, and back."""

from datetime import UTC, datetime

from google.protobuf.timestamp_pb2 import Timestamp


def encode_time(time: datetime) -> Timestamp:
    message = Timestamp()
    message.FromDatetime(time)
    return message


def decode_time(message: Timestamp) -> datetime:
    return message.ToDatetime(UTC)
