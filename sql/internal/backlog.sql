-- Events that wait: in the backlog, or in a request to move or replay them.

-- Each batch with what is left of it.
create or replace view rowcast._batches as
select b.id, b.endpoint_id, b.entity_id, b.first_number, b.last_number, b.stored_at, b.format, b.payload,
       coalesce(l.delivered_through, 0) as delivered_through,
       case when b.first_number <= l.delivered_through then l.head_left else b.events end as events,
       case when b.first_number <= l.delivered_through then l.head_at else b.oldest_at end as oldest_at
from rowcast._backlog b
left join rowcast._lanes l using (endpoint_id, entity_id)
where b.last_number > coalesce(l.delivered_through, 0);

create or replace view rowcast._waiting as
select endpoint_id, entity_id, first_number, delivered_through, events, oldest_at, last_number from rowcast._batches
union all
select endpoint_id, entity_id, 0, position[1], events, oldest_at, last_number
from rowcast._requests
where endpoint_id is not null;

-- What is left of each replay. Of an event that several history endpoints keep, the first one's is sent.
create or replace view rowcast._replayed_events as
select r.id as request_id, r.endpoint_id, r.entity_id, r.stored_at, r.last_number, h.*
from rowcast._requests r
cross join unnest(r.numbers) number
cross join lateral (
    select control_number, event, legal_entity, former_legal_entity, payload
    from rowcast._history
    where control_number = number
    order by endpoint_id
    limit 1) h
where number > r.position[1];

create or replace view rowcast._waiting_events as
select b.endpoint_id, b.entity_id, b.stored_at, u.control_number, u.event, u.legal_entity, u.body, b.last_number
from (
    select endpoint_id, entity_id, stored_at, delivered_through, format, payload, last_number from rowcast._batches
    union all
    select endpoint_id, entity_id, stored_at, position[1], format, payload, last_number
    from rowcast._requests
    where kind in ('move', 'merge')
) b
cross join rowcast._unpack(b.format, b.payload) u
where u.control_number > b.delivered_through
union all
select endpoint_id, entity_id, stored_at, control_number, event, legal_entity, convert_from(payload, 'UTF8'),
       last_number
from rowcast._replayed_events;

-- Takes the oldest batches out of an endpoint's lanes, or one of them, and returns them.
create or replace function rowcast._take_backlog(
    target bigint, entity bigint, stored_before timestamptz default 'infinity', most_batches integer default null)
returns setof rowcast._batches
language plpgsql as $$
declare
    batch rowcast._batches;
begin
    for batch in
        select b.*
        from rowcast._batches b
        -- Always from the start of a lane, even if the clock has stepped back between batches.
        join (
            select entity_id, max(last_number) as through
            from rowcast._backlog
            where endpoint_id = target and stored_at < stored_before
            group by entity_id) due using (entity_id)
        where endpoint_id = target and entity_id = coalesce(entity, entity_id) and last_number <= due.through
        order by entity_id, last_number
        limit most_batches
    loop
        delete from rowcast._backlog where id = batch.id returning format, payload into batch.format, batch.payload;
        continue when not found;
        insert into rowcast._discards (endpoint_id, entity_id, through)
        values (target, batch.entity_id, batch.last_number);
        perform rowcast._wake_daemon();
        return next batch;
    end loop;
end $$;

create or replace function rowcast._waiting_numbers(batch rowcast._batches)
returns int8range
language sql immutable
return int8range(greatest((batch).first_number, (batch).delivered_through + 1), (batch).last_number, '[]');

-- Null unless the request has an event that was selected for its endpoint, and that has yet to reach it.
create or replace function rowcast._requested_numbers(request rowcast._requests)
returns int8range
language sql immutable
return case when (request).kind = 'merge' or (request).behind is not null
            then int8range((request).last_number, (request).last_number, '[]') end;

-- These three return how many events there were.
create or replace function rowcast._drop_backlog(target bigint, entity bigint, before timestamptz default 'infinity')
returns bigint
language plpgsql as $$
declare
    dropped bigint;
begin
    with requests as (
        delete from rowcast._requests
        where endpoint_id = target and entity_id = coalesce(entity, entity_id) and stored_at < before
        returning entity_id, events, rowcast._requested_numbers(_requests) as numbers
    ), lanes as (
        select sum(events) as events, rowcast._note_fate(target, entity_id, range_agg(numbers), 'discarded')
        from (
            select * from requests
            union all
            select entity_id, events, rowcast._waiting_numbers(b)
            from rowcast._take_backlog(target, entity, before) b) gone
        group by entity_id)
    select coalesce(sum(events), 0) into dropped from lanes;
    perform rowcast._wake_daemon();
    return dropped;
end $$;

-- Hands a removed endpoint's waiting events to its successor, or without one drops them.
create or replace function rowcast._pass_on_backlog(removed rowcast._endpoints, most_batches integer default null)
returns bigint
language plpgsql as $$
declare
    successor constant bigint := (select id from rowcast._endpoints e where name = removed.successor and not e.removed);
    destination constant text := 'to ' || removed.successor;
    moved bigint;
begin
    if successor is null then
        return rowcast._drop_backlog(removed.id, null);
    end if;
    perform rowcast._note_fate(removed.id, entity_id, range_agg(rowcast._requested_numbers(r)), 'moved', destination)
    from rowcast._requests r
    where endpoint_id = removed.id
    group by entity_id;
    update rowcast._requests
    set endpoint_id = successor, reselect = reselect or entity_id = any (removed.successor_selects)
    where endpoint_id = removed.id;
    with batches as materialized (
        select b.*,
               rowcast._note_fate(removed.id, entity_id, multirange(rowcast._waiting_numbers(b)), 'moved', destination)
        from rowcast._take_backlog(removed.id, null, most_batches => most_batches) b
    ), requests as (
        insert into rowcast._requests
            (kind, entity_id, position, endpoint_id, reselect, events, last_number, oldest_at, format, tenant, payload)
        select 'move', entity_id, array[delivered_through], successor, entity_id = any (removed.successor_selects),
               events, last_number, oldest_at, format, rowcast._tenant(successor), payload
        from batches
        returning events)
    select coalesce(sum(events), 0) into moved from requests;
    return moved;
end $$;

create or replace function rowcast._give_up(endpoint rowcast._endpoints, after text, milliseconds numeric)
returns bigint
language plpgsql as $$
declare
    -- The error log is not compressed, and must leave the backlog room.
    room constant bigint := (select budget / 2 - used from rowcast._storage);
    logged bigint;
begin
    if room <= 0 then
        return 0;
    end if;
    insert into rowcast._errors (
        endpoint, selected_for, entity_id, control_number, event, legal_entity, former_legal_entity, cause, attempts,
        attempts_left, tenant, payload)
    select endpoint.name, endpoint.id, b.entity_id, u.control_number, u.event, u.legal_entity, u.former_legal_entity,
           format('gave up after %s in the backlog', after), 0, 0, (select rowcast._tenant(endpoint.id)),
           convert_to(u.body, 'UTF8')
    from rowcast._take_backlog(
        endpoint.id, null, now() - milliseconds * interval '1 ms', least(room / 500000 + 1, 20)::integer) b
    cross join rowcast._unpack(b.format, b.payload) u
    where u.control_number > b.delivered_through;
    get diagnostics logged = row_count;
    return logged;
end $$;

create or replace function rowcast._discard_backlog(
    caller regrole, endpoint text, entity text, stored_before timestamptz)
returns bigint
language plpgsql as $$
begin
    perform rowcast._audit(caller, 'discard_backlog', jsonb_build_object('endpoint', endpoint, 'entity', entity));
    return rowcast._drop_backlog(
        rowcast._endpoint_id(caller, endpoint), case when entity is not null then rowcast._entity_id(entity) end,
        coalesce(stored_before, 'infinity'));
end $$;

create or replace function rowcast._read_backlog(given jsonb)
returns table (head jsonb, payload bytea)
language plpgsql stable as $$
declare
    most_bytes bigint := (given -> 'most_bytes')::bigint;
begin
    for head, payload in
        select jsonb_build_object('format', b.format, 'legal_entity_column', e.legal_entity_column), b.payload
        from rowcast._backlog b
        left join rowcast._entities e on e.id = b.entity_id
        where (b.endpoint_id, b.entity_id) = ((given -> 'endpoint_id')::bigint, (given -> 'entity_id')::bigint)
          and b.last_number > (given -> 'after')::bigint
        order by b.last_number
        limit 1000
    loop
        return next;
        most_bytes := most_bytes - octet_length(payload);
        exit when most_bytes <= 0;
    end loop;
end $$;

-- Whole batches of an endpoint's lanes, in the order of their first numbers, and never only some that share one.
create or replace function rowcast._read_batches(given jsonb)
returns table (head jsonb, payload bytea)
language plpgsql stable set enable_sort = off as $$
declare
    most_bytes bigint := (given -> 'most_bytes')::bigint;
    left_out constant bigint[] := array(select jsonb_array_elements(given -> 'except')::bigint);
    last_start bigint;
    -- Through a cursor, so that the batches past the last are not read.
    batches no scroll cursor for
        select entity_id, first_number, format, b.payload,
               case when format = 1 then (select legal_entity_column from rowcast._entities where id = entity_id) end
                   as legal_entity_column
        from rowcast._backlog b
        where endpoint_id = (given -> 'endpoint_id')::bigint
          and first_number >= (given -> 'from')::bigint
          and entity_id not in (select unnest(left_out))
        order by first_number;
begin
    for batch in batches loop
        exit when most_bytes <= 0 and batch.first_number > last_start;
        head := jsonb_build_object(
            'entity_id', batch.entity_id, 'format', batch.format, 'legal_entity_column', batch.legal_entity_column);
        payload := batch.payload;
        return next;
        most_bytes := most_bytes - octet_length(payload);
        last_start := batch.first_number;
    end loop;
end $$;
