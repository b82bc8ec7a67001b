"""Gives each event one side effect, however often it arrives: python inbox.py AMQP_URL QUEUE DATABASE_URL"""

import json
import sys
from decimal import Decimal
from typing import Any

import pika
import psycopg

TABLES = """
    create table if not exists inbox (source text, control_number bigint, primary key (source, control_number));
    create table if not exists notifications (text text)
"""


def handle(database: psycopg.Connection[Any], event: dict[str, Any]) -> None:
    # The number and the work commit together, or neither does.
    with database.transaction():
        claim = "insert into inbox values (%s, %s) on conflict do nothing"
        if database.execute(claim, (event["source"], event["control_number"])).rowcount == 1:
            database.execute("insert into notifications values (%s)", (f"{event['event']} {event.get('key')}",))


def main(amqp_url: str, queue: str, database_url: str) -> None:
    with psycopg.connect(database_url, autocommit=True) as database:
        database.execute(TABLES)
        channel = pika.BlockingConnection(pika.URLParameters(amqp_url)).channel()
        channel.basic_qos(prefetch_count=100)
        for method, _, body in channel.consume(queue):
            if method is None or method.delivery_tag is None or body is None:
                continue
            event = json.loads(body, parse_float=Decimal)
            if not event.get("test"):
                handle(database, event)
            channel.basic_ack(method.delivery_tag)


if __name__ == "__main__":
    main(*sys.argv[1:])
