create or replace function rowcast._store_limit(
    caller regrole, events bigint, per interval, entity text, endpoint text, mode text)
returns void
language plpgsql as $$
#variable_conflict use_column
declare
    destination bigint;
begin
    if (events > 0) is not true then
        perform rowcast._refuse(
            'a limit must allow at least one event',
            'To send nothing for now, pause the endpoint.'
        );
    elsif (per between '1 millisecond' and '366 days') is not true then
        perform rowcast._refuse(
            'a limit''s window must last from a millisecond to a year',
            'Give one such as ''1 second'' or ''5 minutes''.'
        );
    elsif (lower(mode) in ('delay', 'warn')) is not true then
        perform rowcast._refuse(format('there is no limit mode %L', mode), 'The modes are delay and warn.');
    end if;
    destination := case when endpoint is not null then rowcast._endpoint_id(caller, endpoint) end;
    if rowcast._is_pattern(entity) then
        insert into rowcast._limit_patterns (pattern, endpoint_id, per, events, mode)
        values (rowcast._pattern(entity), destination, _store_limit.per, _store_limit.events, lower(_store_limit.mode))
        on conflict (pattern, endpoint_id, per) do update
        set events = excluded.events, mode = excluded.mode;
        perform rowcast._follow_limit_patterns(array(select id from rowcast._entities));
    else
        insert into rowcast._limits (entity_id, endpoint_id, per, events, mode)
        values (
            case when entity is not null then rowcast._entity_id(entity) end,
            destination, _store_limit.per, _store_limit.events, lower(_store_limit.mode))
        on conflict (entity_id, endpoint_id, per) do update
        set events = excluded.events, mode = excluded.mode, pattern_id = null;
    end if;
    perform rowcast._audit(
        caller,
        'set_limit',
        jsonb_build_object('events', events, 'per', per, 'entity', entity, 'endpoint', endpoint, 'mode', mode)
    );
    perform rowcast._config_changed();
end $$;

create or replace function rowcast._set_limit(
    caller regrole, events bigint, per interval, entity text, endpoint text, mode text)
returns void
language plpgsql as $$
begin
    perform rowcast._store_limit(caller, events, per, entity, endpoint, mode);
    perform rowcast._check_combinations(endpoint);
end $$;

-- Removes the scope's limit with this window, or all of the scope's. Returns how many there were.
create or replace function rowcast._remove_limit(caller regrole, per interval, entity text, endpoint text)
returns bigint
language plpgsql as $$
declare
    destination constant bigint := case when endpoint is not null then rowcast._endpoint_id(caller, endpoint) end;
    target bigint;
    removed bigint;
begin
    if rowcast._is_pattern(entity) then
        delete from rowcast._limit_patterns l
        where pattern = rowcast._pattern(entity)
            and endpoint_id is not distinct from destination
            and l.per = coalesce(_remove_limit.per, l.per);
    else
        target := case when entity is not null then rowcast._entity_id(entity) end;
        delete from rowcast._limits l
        where entity_id is not distinct from target
            and endpoint_id is not distinct from destination
            and l.per = coalesce(_remove_limit.per, l.per);
    end if;
    get diagnostics removed = row_count;
    perform rowcast._follow_limit_patterns(array(select id from rowcast._entities));
    perform rowcast._audit(
        caller, 'remove_limit', jsonb_build_object('per', per, 'entity', entity, 'endpoint', endpoint));
    perform rowcast._config_changed();
    return removed;
end $$;

-- Each endpoint has its own window; `used` is the fullest one's count.
create or replace view rowcast._limit_use as
select
    l.id, e.name as entity, p.name as endpoint, l.events, l.per, l.mode,
    coalesce(w.used, 0) as used,
    w.crossed_at,
    concat(l.events, ' per ', l.per, ' for ' || e.name, ' to ' || p.name) as description
from rowcast._limits l
left join rowcast._entities e on e.id = l.entity_id
left join rowcast._endpoints p on p.id = l.endpoint_id
cross join lateral (
    select
        max((
            select sum((bucket ->> 1)::bigint)
            from jsonb_array_elements(buckets) bucket
            where (bucket ->> 0)::bigint > rowcast._micros(now() - l.per)
        ))::bigint as used,
        max(crossed_at) as crossed_at
    from rowcast._windows
    where limit_id = l.id
) w;

-- The limits as they were set: a pattern's once, and not for each of its entities.
create or replace view rowcast._given_limits as
select u.entity, u.endpoint, u.events, u.per, u.mode
from rowcast._limit_use u
join rowcast._limits l using (id)
where l.pattern_id is null
union all
select l.pattern, p.name, l.events, l.per, l.mode
from rowcast._limit_patterns l
left join rowcast._endpoints p on p.id = l.endpoint_id;

-- The limits that can make each lane wait.
create or replace view rowcast._lane_limits as
select e.id as entity_id, p.id as endpoint_id, l.id, l.events, l.per, l.entity_id is null as is_shared
from rowcast._limits l
join rowcast._entities e on e.id = coalesce(l.entity_id, e.id)
join rowcast._endpoints p on p.id = coalesce(l.endpoint_id, p.id)
where l.mode = 'delay';
