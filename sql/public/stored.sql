-- Stored events. A payload is null, or in history the event is left out, unless the reader may read its entity.

-- The lanes whose stored events are closed to a subscriber.
create or replace view rowcast._revoked_lanes as
select endpoint_id, entity_id
from rowcast._entitlements n, rowcast._reader
where not privileges @> '{manage_endpoints}'
  -- A revocation is recorded a moment later, and not while its role keeps a transaction in the way.
  and (revocation is not null or subscriber is not null and not privileges @> '{activate}' and not exists (
      select
      from rowcast._assignments s
      where (s.entity_id, s.event) = (n.entity_id, n.event)
        and (s.legal_entity is null or s.legal_entity = n.legal_entity)
        and pg_has_role(s.role, 'usage')));

create or replace view rowcast._visible_backlog with (security_barrier) as
select p.name as endpoint, e.name as entity, w.control_number, w.event, w.legal_entity, w.stored_at,
       body.shown::json as payload, rowcast._stored_key(body.shown) as key, w.last_number as batch_end
from rowcast._waiting_events w
join rowcast._endpoints p on p.id = w.endpoint_id
join rowcast._entities e on e.id = w.entity_id
cross join lateral (
    select case
        when rowcast._may_read_entity(
                 (select role from rowcast._reader), (select privileges from rowcast._reader),
                 e.name, e.relation, e.business)
             and (p.id, e.id) not in (select * from rowcast._revoked_lanes)
        then w.body end) body (shown)
where (select privileges from rowcast._reader) @> '{manage_endpoints}'
   or pg_has_role(p.owner, 'usage');

create or replace view rowcast.backlog with (security_barrier) as
select endpoint, entity, control_number, event, legal_entity, stored_at, payload, key from rowcast._visible_backlog;

create or replace view rowcast.errors with (security_barrier) as
select r.id, r.endpoint, e.name as entity, r.event, r.legal_entity, r.control_number, r.state, r.cause, r.attempts,
       r.first_attempt_at, r.last_attempt_at, r.next_attempt_at,
       body.shown::json as payload, case when e.id is not null then rowcast._stored_key(body.shown) end as key
from rowcast._error_states r
left join rowcast._entities e on e.id = r.entity_id
cross join lateral (
    select case
        when e.id is null
             or rowcast._may_read_entity(
                    (select role from rowcast._reader), (select privileges from rowcast._reader),
                    e.name, e.relation, e.business)
                and (coalesce(r.own_endpoint_id, 0), e.id) not in (select * from rowcast._revoked_lanes)
        then convert_from(r.payload, 'UTF8') end) body (shown)
where (select privileges from rowcast._reader) @> '{manage_endpoints}'
   or pg_has_role(r.owner, 'usage');

create or replace view rowcast._entity_names with (security_barrier) as
select name, relation
from rowcast._entities e
where (select privileges from rowcast._reader) @> '{manage_endpoints}'
   or exists (select from rowcast._assignments where entity_id = e.id and pg_has_role(role, 'usage'));

-- The name of the entity that _entity_id would find, for those who only read.
create or replace function rowcast._entity_name(given text)
returns text
language plpgsql stable strict set search_path = pg_catalog, pg_temp as $$
declare
    found_table regclass;
begin
    if exists (select from rowcast._entity_names where name = given) then
        return given;
    end if;
    found_table := rowcast._find_table(given);
    return coalesce((select name from rowcast._entity_names where relation = found_table), found_table::text);
end $$;

create or replace view rowcast._error_ids as
select id from rowcast._errors;

-- The ids of the newest entries below `below` that match, and where to go on if there may be more.
-- It looks at a bounded number of entries, so that it answers at once however large the log is.
create or replace function rowcast._error_page(
    endpoint text, search text, below bigint, most integer, cause text, out ids bigint[], out older bigint)
language plpgsql stable set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan as $$
#variable_conflict use_variable
declare
    newest constant bigint := (select max(id) from rowcast._error_ids where id < coalesce(below, 9e18::bigint));
    width integer;
begin
    -- A barrier is read to its end before it is sorted, so a narrow range is tried first.
    foreach width in array '{500,20000}'::integer[] loop
        ids := array(
            select r.id
            from rowcast.errors r
            where r.id between newest - width and newest
              and (endpoint is null or r.endpoint = endpoint)
              and rowcast._mentions(search, r.cause, r.event)
              and (cause is null or rowcast._cause_group(r.cause) = cause)
            order by r.id desc
            limit most);
        older := coalesce(ids[most], newest - width);
        exit when cardinality(ids) = most;
    end loop;
    older := case when older > (select min(id) from rowcast._error_ids) then older end;
end $$;

create or replace view rowcast._readable_history as
select p.name as endpoint, h.control_number, h.committed_at as time, e.name as entity, h.event, h.legal_entity, h.key,
       h.correlation_id, convert_from(h.payload, 'UTF8')::json as payload
from rowcast._history h
join rowcast._endpoints p on p.id = h.endpoint_id and not p.removed
join rowcast._entities e on e.id = h.entity_id
where rowcast._may_read_entity(
    (select role from rowcast._reader), (select privileges from rowcast._reader), e.name, e.relation, e.business);

create or replace view rowcast.history with (security_barrier) as
select endpoint, control_number, time, entity, event, legal_entity, key, correlation_id, payload
from rowcast._readable_history;

-- An order asked for outside a barrier cannot use an index inside it.
create or replace view rowcast._visible_history with (security_barrier) as
select * from rowcast._readable_history order by control_number;

-- Oldest first, and each event once. `event` is an event's name or an entity's. `key` is a business event's, or a
-- row's as JSON.
create or replace function rowcast.find_history(
    event text default null,
    key text default null,
    correlation_id text default null,
    since timestamptz default null,
    until timestamptz default null,
    most bigint default null)
returns setof rowcast.history
language plpgsql stable set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan as $$
#variable_conflict use_variable
declare
    subject constant text := substring(event from '^(.+)\.');
    word constant text := case
        when exists (select from rowcast._entity_names where name = event) then null
        when split_part(event, '.', -1) = any (rowcast._table_events() || '{read,backfilled}')
            or exists (select from rowcast._entity_names where name = subject and relation is null)
        then substring(event from '^.+(\.[^.]+)$') end;
    entity constant text := rowcast._entity_name(case when word is null then event else subject end);
    -- Only plain comparisons get through the barrier, so their values are worked out beforehand.
    keys constant text[] := array[left(key, 500), left(rowcast._row_key(key), 500)];
    correlation constant text := left(correlation_id, 500);
    -- A control number is never below its commit time.
    lowest constant bigint := case when isfinite(since) then rowcast._micros(since) - 1000000 else 0 end;
    matches no scroll cursor for
        select *
        from rowcast._visible_history h
        where (entity is null or h.entity = entity)
          and (word is null or right(h.event, length(word)) = word)
          and (key is null or h.key = any (keys))
          and (correlation is null or h.correlation_id = correlation)
          and (since is null or h.time >= since and h.control_number >= lowest)
          and (until is null or h.time < until);
    previous bigint;
begin
    for kept in matches loop
        continue when kept.control_number = previous;
        exit when most <= 0;
        return next kept;
        previous := kept.control_number;
        most := most - 1;
    end loop;
end $$;

-- Whoever may raise events may take them back, but not read what others have raised.
create or replace view rowcast.scheduled with (security_barrier) as
select s.id, s.not_before, e.name || '.' || h.event as event, h.key, h.legal_entity,
       coalesce(h.correlation_id, s.context ->> 'correlation_id') as correlation_id,
       s.raised_at,
       case when (select privileges from rowcast._reader) @> '{manage_endpoints}' then s.data::jsonb end as data
from rowcast._scheduled s
cross join json_to_record(s.head::json) h (
    entity_id bigint, event text, key text, legal_entity text, correlation_id text)
join rowcast._entities e on e.id = h.entity_id;
