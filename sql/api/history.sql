-- What history endpoints have been sent, and sending it again.

create or replace function rowcast._keep_history(
    endpoint text, numbers bigint[], entities bigint[], events text[], legal_entities text[], keys text[], correlation_ids text[],
    times bigint[], payloads bytea[])
returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    target constant bigint := (select id from rowcast._endpoints where name = endpoint and not removed);
begin
    insert into rowcast._history (endpoint_id, control_number, entity_id, event, legal_entity, key, correlation_id, committed_at, payload)
    select target, number, entity, event, legal_entity, left(key, 500), left(correlation_id, 500), rowcast._time(micros), payload
    from unnest(numbers, entities, events, legal_entities, keys, correlation_ids, times, payloads)
         h (number, entity, event, legal_entity, key, correlation_id, micros, payload)
    where target is not null
    on conflict do nothing;
end $$;

create or replace view rowcast.history with (security_barrier) as
select p.name as endpoint, h.control_number, h.committed_at as time, e.name as entity, h.event, h.legal_entity, h.key, h.correlation_id,
       convert_from(h.payload, 'UTF8')::json as payload
from rowcast._history h
join rowcast._endpoints p on p.id = h.endpoint_id and not p.removed
join rowcast._entities e on e.id = h.entity_id
where rowcast._may_read_entity(e.name, e.business, e.relation);

-- A row's key as the daemon writes it: without spaces, its columns in alphabetical order.
create or replace function rowcast._row_key(given text) returns text language plpgsql immutable as $$
begin
    return (select '{' || string_agg(to_json(key) || ':' || value, ',' order by key collate "C") || '}'
            from json_each(regexp_replace(given, '("(?:[^"\\]|\\.)*")|\s+', '\1', 'g')::json));
exception when data_exception then
    return null;
end $$;

-- The events that the caller may read, oldest first. `event` is an event's name or an entity's.
-- `key` is a business event's, or a row's as JSON.
create or replace function rowcast._select_history(
    event text, key text, correlation_id text, since timestamptz, until timestamptz, most bigint)
returns setof rowcast._history language plpgsql stable set plan_cache_mode = force_custom_plan as $$
#variable_conflict use_variable
declare
    compact constant text := rowcast._row_key(key);
    entity constant bigint := (select id from rowcast._entities where name = event);
    endpoints constant bigint[] := array(select id from rowcast._endpoints where not removed);
begin
    return query
    select distinct on (h.control_number) h.* from rowcast._history h
    where (event is null or h.event = event or h.entity_id = entity) and h.endpoint_id = any (endpoints)
      and exists (select from rowcast._entities e where e.id = h.entity_id and rowcast._may_read_entity(e.name, e.business, e.relation))
      and (key is null or h.key in (left(key, 500), left(compact, 500)))
      and (correlation_id is null or h.correlation_id = left(correlation_id, 500))
      -- A control number is never below its commit time, so the key narrows the search.
      and (since is null or h.committed_at >= since and h.control_number >= extract(epoch from greatest(since, 'epoch'))::bigint * 1000000 - 1000000)
      and (until is null or h.committed_at < until)
    order by h.control_number limit most;
end $$;

create or replace function rowcast.find_history(
    event text default null, key text default null, correlation_id text default null,
    since timestamptz default null, until timestamptz default null, most bigint default null)
returns setof rowcast.history language sql stable security definer set search_path = pg_catalog, pg_temp
begin atomic
    select p.name, h.control_number, h.committed_at, e.name, h.event, h.legal_entity, h.key, h.correlation_id, convert_from(h.payload, 'UTF8')::json
    from rowcast._select_history(event, key, correlation_id, since, until, most) h
    join rowcast._endpoints p on p.id = h.endpoint_id
    join rowcast._entities e on e.id = h.entity_id
    order by h.control_number;
end;

-- Sends the chosen events to an endpoint, as resends with their own control numbers. Returns how many.
create or replace function rowcast.replay(
    endpoint text, event text default null, key text default null, correlation_id text default null,
    since timestamptz default null, until timestamptz default null)
returns bigint language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
#variable_conflict use_variable
declare
    destination constant bigint := rowcast._endpoint_id(endpoint);
    attempts constant integer := rowcast._attempts(destination);
    lane record;
    replayed bigint := 0;
begin
    for lane in
        with queued as (
            insert into rowcast._errors (endpoint, entity_id, control_number, event, legal_entity, cause, attempts, attempts_left, next_attempt_at, payload)
            select endpoint, h.entity_id, h.control_number, h.event, h.legal_entity, 'replayed from history', 0, attempts, now(), h.payload
            from rowcast._select_history(event, key, correlation_id, since, until, null) h
            returning id, entity_id)
        select entity_id, array_agg(id) as ids from queued group by entity_id
    loop
        perform rowcast._check_tenancy(lane.ids, lane.entity_id, destination);
        replayed := replayed + cardinality(lane.ids);
    end loop;
    perform rowcast._refuse(format('the %s events do not fit what is left of storage_budget', replayed),
        'Replay a shorter range at a time.', 'program_limit_exceeded')
    from rowcast._storage where used >= budget and replayed > 0;
    perform rowcast._wake_daemon(), rowcast._audit('replay', jsonb_build_object(
        'endpoint', endpoint, 'event', event, 'correlation_id', correlation_id, 'since', since, 'until', until, 'events', replayed));
    return replayed;
end $$;

-- Expires by the hour, a little at a time. Returns whether there is more.
create or replace function rowcast._expire_history() returns boolean language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    most constant integer := 20000;
    due record;
    expired bigint;
begin
    for due in select id, case when removed then 'infinity' else date_trunc('hour', now()) - rowcast._setting('retention', id) * interval '1 ms' end as before
               from rowcast._endpoints loop
        with history as (
            delete from rowcast._history where ctid = any (array(
                select ctid from rowcast._history where endpoint_id = due.id and stored_at < due.before limit most)) returning 1
        ), received as (
            delete from rowcast._received where ctid = any (array(
                select ctid from rowcast._received where listener_id = due.id and received_at < due.before limit most)) returning 1)
        select (select count(*) from history) + (select count(*) from received) into expired;
        if expired >= most then
            return true;
        end if;
    end loop;
    return false;
end $$;
