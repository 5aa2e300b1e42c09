"""Times as protobuf timestamps, and back."""

from datetime import UTC, datetime, timedelta

from google.protobuf.timestamp_pb2 import Timestamp

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def encode_time(time: datetime) -> Timestamp:
    message = Timestamp()
    message.FromDatetime(time)
    return message


def decode_time(message: Timestamp) -> datetime:
    # `ToDatetime` takes several times as long, and each version in an update has a time.
    return _EPOCH + timedelta(0, message.seconds, message.nanos // 1000)
