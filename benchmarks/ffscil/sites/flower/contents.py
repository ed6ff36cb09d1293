"""Our messages as the contents of Flower's, which travel as a tree of pieces."""

import json

from flwr.app import Array, ArrayRecord, RecordDict
from flwr.app import Message as FlowerMessage

from ffscil.io import limits
from ffscil.sites.flower import internals
from ffscil.sites.messages import Malformed, Message, TooLarge, decoded

RECORD = "parcel"
MOST_HTTP_BYTES = 6 * limits.MEGABYTE  # of one request or response


def too_large(most_bytes: int) -> TooLarge:
    return TooLarge(f"its message is over the limit of {most_bytes / limits.MEGABYTE:g} MB")


def as_content(message: Message, most_bytes: int) -> RecordDict:
    parts = message.encoded()
    if sum(map(len, parts.values())) > most_bytes:
        raise too_large(most_bytes)
    arrays = {name: Array(dtype="uint8", shape=(len(data),), stype="bytes", data=data) for name, data in parts.items()}
    return RecordDict({RECORD: ArrayRecord(arrays)})


def as_message(message_id: str, objects: dict[str, bytes], most_bytes: int) -> Message:
    try:
        size = sum(_array_bytes(content, objects) for content in objects.values())
        if size <= most_bytes:
            message = internals.inflate_object_from_contents(message_id, objects)
            assert isinstance(message, FlowerMessage)
            parts = {name: array.data for name, array in message.content.array_records[RECORD].items()}
    except Exception as error:  # Flower's parsers raise many kinds
        raise Malformed("its message is malformed") from error
    if size > most_bytes:
        raise too_large(most_bytes)
    return decoded(parts)


def _array_bytes(content: bytes, objects: dict[str, bytes]) -> int:
    """Work out an array's size. Equal chunks travel once, so a small message can unfold into a huge one."""
    if internals.get_object_type_from_object_content(content) != Array.__name__:
        return 0
    chunks = internals.get_object_children_ids_from_object_content(content)
    order = json.loads(internals.get_object_body(content, Array))["arraychunk_ids"]
    return sum(len(objects[chunks[index]]) for index in order)
