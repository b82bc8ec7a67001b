# rowcast with a PostgreSQL and a RabbitMQ of its own, for trying it out. docs/operating.md has the steps.
x-rowcast: &rowcast
  build: ..
  environment:
    ROWCAST_DATABASE: postgres://postgres:example@postgres/shop
    ROWCAST_SECRET_MQ: example

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical]
    environment: {POSTGRES_DB: shop, POSTGRES_PASSWORD: example}
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1], interval: 2s, retries: 30}
  mq:
    image: rabbitmq:4
    environment: {RABBITMQ_DEFAULT_USER: app, RABBITMQ_DEFAULT_PASS: example}
  init:
    <<: *rowcast
    command: [init]
    depends_on: {postgres: {condition: service_healthy}}
  rowcast:
    <<: *rowcast
    restart: unless-stopped
    ports: ["127.0.0.1:9464:9464"]
    depends_on: {init: {condition: service_completed_successfully}}
