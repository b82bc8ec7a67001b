"""Reads rowcast's output with other projects' libraries: readers.py READER INPUT_FILE prints a JSON array."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def webhooks(given: Json) -> list[Any]:
    from standardwebhooks import Webhook

    return [Webhook(given["secret"]).verify(post["body"], post["headers"]) for post in given["posts"]]


def cloud_events(bodies: list[str]) -> list[Json]:
    from cloudevents.core.formats.json import JSONFormat
    from cloudevents.core.v1.event import CloudEvent

    events = (JSONFormat().read(CloudEvent, body) for body in bodies)
    return [{**event.get_attributes(), "data": event.get_data()} for event in events]


def event_grid(bodies: list[str]) -> list[Json]:
    from azure.core.messaging import CloudEvent
    from azure.eventgrid import EventGridEvent

    def parse(item: Json) -> Json:
        if "specversion" in item:
            cloud: CloudEvent[Any] = CloudEvent.from_dict(item)
            return {"id": cloud.id, "type": cloud.type, "time": cloud.time, "data": cloud.data}
        grid = EventGridEvent.from_dict(item)
        return {"id": grid.id, "type": grid.event_type, "time": grid.event_time, "data": grid.data}

    return [parse(item) for body in bodies for item in json.loads(body)]


async def streams(given: Json) -> list[Json]:
    """Everything in each stream, up to a message without properties that it first puts there."""
    import rstream

    messages: list[Json] = []
    login = {"host": "127.0.0.1", "port": given["port"], "username": "guest", "password": "guest"}

    async def read(stream: str) -> None:
        ended = asyncio.Event()

        def take(message: Any, _: Any) -> None:
            if message.properties is None:
                ended.set()
            else:
                event = json.loads(message.body)
                messages.append({"stream": stream, "id": message.properties.message_id.decode(), "event": event})

        async with rstream.Producer(**login) as producer:
            await producer.send_wait(stream, rstream.AMQPMessage(body=b"end"))
        async with rstream.Consumer(**login) as consumer:
            await consumer.subscribe(stream, take, decoder=rstream.amqp_decoder)
            await asyncio.wait_for(ended.wait(), 120)

    for name in given["streams"]:
        await read(name)
    return messages


if __name__ == "__main__":
    readers: Json = {
        "webhooks": webhooks,
        "cloudevents": cloud_events,
        "eventgrid": event_grid,
        "streams": lambda given: asyncio.run(streams(given)),
    }
    print(json.dumps(readers[sys.argv[1]](json.loads(Path(sys.argv[2]).read_text("utf-8"))), default=str))
