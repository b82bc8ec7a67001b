-- The last take-over of each endpoint.
create table rowcast._take_overs (
    endpoint_id  bigint primary key references rowcast._endpoints,
    slot         name not null,
    -- A place in the WAL behind its signal, once that has committed.
    signalled_by pg_lsn,
    is_read      boolean not null default false,
    -- Why the slot could not be read.
    failure      text
);
