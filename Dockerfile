FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --features kafka --path . --root /built

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libssl3 && rm -rf /var/lib/apt/lists/*
COPY --from=build /built/bin/rowcast /usr/local/bin/
USER nobody
ENV ROWCAST_LISTEN=0.0.0.0:9464
ENTRYPOINT ["rowcast"]
CMD ["run"]
