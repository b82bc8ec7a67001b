-- The requests of lanes that coalesce. src/store/merges.rs has their invariant, and does the merging.
-- There may be millions, so each query here goes by an index.

-- After a step back of the clock it would otherwise wait for the whole step.
create or replace function rowcast._has_waited(stored_at timestamptz, milliseconds numeric)
returns boolean
language sql stable
return milliseconds is null or stored_at not between now() - milliseconds * interval '1 ms' and clock_timestamp();

-- Each lane that has requests of any kind, and whether any can go.
create or replace view rowcast._requested_lanes as
with recursive oldest as (
    (select endpoint_id, entity_id, kind, stored_at
     from rowcast._requests
     where endpoint_id is not null
     order by endpoint_id, entity_id, id
     limit 1)
    union all
    select next.*
    from oldest, lateral (
        select endpoint_id, entity_id, kind, stored_at
        from rowcast._requests
        where (endpoint_id, entity_id) > (oldest.endpoint_id, oldest.entity_id)
        order by endpoint_id, entity_id, id
        limit 1) next)
select endpoint_id, entity_id,
       kind <> 'merge' or rowcast._has_waited(stored_at, rowcast._setting('coalesce', endpoint_id)) as is_due
from oldest;

create or replace view rowcast._merged_lanes as
select endpoint_id, entity_id
from rowcast._requested_lanes lane, lateral (
    select
    from rowcast._requests
    where (endpoint_id, entity_id) = (lane.endpoint_id, lane.entity_id) and kind = 'merge'
    order by keys[1], id
    limit 1) one;

-- For each of the keys, its latest request if a change may be merged into that. They stay locked for _save_merged.
create or replace function rowcast._read_mergeable(given jsonb)
returns table (head jsonb, payload bytea)
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off as $$
declare
    destination constant bigint := (given -> 'lane' -> 'endpoint_id')::bigint;
    target constant bigint := (given -> 'lane' -> 'entity_id')::bigint;
    closed_through constant bigint := greatest((given -> 'loaded_through')::bigint, (
        select max(id)
        from rowcast._requests
        where (endpoint_id, entity_id, keys[1]) = (destination, target, 0) and kind = 'merge'));
begin
    -- An erased row's old values must not pass to a later change.
    if exists (select from rowcast._erasures where entity_id = target) then
        return;
    end if;
    return query
    select jsonb_build_object('id', r.id, 'key', wanted.key, 'format', r.format), r.payload
    from (select value::bigint from jsonb_array_elements(given -> 'keys')) wanted (key)
    cross join lateral (
        select id
        from rowcast._requests
        where (endpoint_id, entity_id, keys[1]) = (destination, target, wanted.key) and kind = 'merge'
        order by id desc
        limit 1) latest
    cross join lateral (select * from rowcast._requests where id = latest.id for no key update skip locked) r
    where r.id > closed_through
      and r.endpoint_id = destination
      and not r.reselect
      -- Another row may have left the key since.
      and not exists (
          select
          from rowcast._requests
          where (endpoint_id, entity_id, keys[2]) = (destination, target, wanted.key)
            and kind = 'merge'
            and id > r.id
          offset 0);
end $$;

create or replace function rowcast._save_merged(given jsonb, payloads bytea[])
returns void
language plpgsql set enable_seqscan = off set enable_hashjoin = off set enable_mergejoin = off as $$
declare
    destination constant bigint := (given -> 'lane' -> 'endpoint_id')::bigint;
    payer constant oid := rowcast._tenant(destination);
begin
    with written as (
        select *
        from rows from (
            jsonb_to_recordset(given -> 'requests') as (
                id bigint, keys bigint[], since bigint, control_number bigint, committed_at bigint),
            unnest(payloads)
        ) with ordinality w (id, keys, since, control_number, committed_at, payload, place)
    ), added as (
        insert into rowcast._requests (
            kind, entity_id, position, endpoint_id, reselect, events, last_number, oldest_at, format, keys, tenant,
            payload)
        select 'merge', (given -> 'lane' -> 'entity_id')::bigint, array[since - 1], destination, false, 1,
               control_number, rowcast._time(committed_at), (given -> 'format')::smallint, keys, payer, payload
        from written
        where id is null
        order by place
    ), rewritten as (
        update rowcast._requests r
        set last_number = w.control_number, payload = w.payload
        from written w
        join rowcast._requests old on old.id = w.id
        where r.id = w.id
        returning r.tenant, pg_column_size(r.payload) - pg_column_size(old.payload) as growth)
    insert into rowcast._usage (bytes, tenant)
    select sum(growth), tenant from rewritten group by tenant having sum(growth) <> 0;
end $$;
