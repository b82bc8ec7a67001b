"""A Celery application that knows nothing of rowcast."""

import json

from celery import Celery

app = Celery()


@app.task
def order_changed(event, row):
    print("ran", json.dumps([event, row]))
