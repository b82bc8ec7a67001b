-- What the console asks besides the API. Each has only its caller's rights, or is a view that filters on them.

-- The names in the API that the reader may use, and `privilege NAME` for each privilege that it holds.
create or replace view rowcast._permitted as
select name
from rowcast._api, rowcast._reader reader
where access <> 'anyone'
  and (_api.privileges && reader.privileges or pg_has_role(rowcast._installer(), 'usage'))
  and reader.privileges @> case name
      when '_visible_configuration' then '{activate}'
      when 'add_listener' then '{raise}'
      else '{}' end::text[]
union all
select 'privilege ' || unnest(privileges) from rowcast._reader;

create or replace view rowcast._reader_state as
select privileges,
       exists (select from rowcast._running_daemon) as daemon_running,
       array(select name from rowcast._endpoints where not removed and pg_has_role(owner, 'usage')) as own_endpoints
from rowcast._reader;

create or replace function rowcast._has_privilege(privilege text)
returns boolean
language sql stable
return (select privilege = any (privileges) from rowcast._reader_state);

create or replace function rowcast._is_daemon_running()
returns boolean
language sql stable
return (select daemon_running from rowcast._reader_state);

-- `ready` means only that nothing is known to be wrong. These two say it only of what a daemon has reached.
create or replace view rowcast._shown_endpoints as
select e.*,
       case
           when e.state <> 'ready' then e.state
           when not (select rowcast._is_daemon_running()) then 'stopped'
           when p.id not in (select endpoint_id from rowcast._endpoint_health) then 'untried'
           else 'ready'
       end as shown_state,
       (select rowcast._has_privilege('manage_endpoints')) or pg_has_role(e.owner, 'usage') as is_own,
       (select count(*) from rowcast._patterns where endpoint_id = p.id) as patterns,
       (select count(*) from rowcast._limits where endpoint_id = p.id) as limits
from rowcast.endpoints e
join rowcast._endpoints p on p.name = e.name and not p.removed;

create or replace view rowcast._shown_lanes as
select *, case when daemon_running then state else 'stopped' end as shown_state, reason as shown_state_note
from rowcast._lane_states;

create or replace view rowcast._waiting_lanes with (security_barrier) as
select *
from rowcast._shown_lanes
where waiting > 0
  and ((select rowcast._has_privilege('manage_endpoints'))
       or endpoint in (select unnest(own_endpoints) from rowcast._reader_state));

create or replace view rowcast._shown_findings as
select *, substring(message from '^endpoint (\S+) ') as subject from rowcast._findings;

create or replace view rowcast._endpoint_settings as
select name from rowcast._setting_definitions where per_endpoint;

-- The catalog by entity. For a role that sees all, it does not go through each table's events.
create or replace view rowcast._subjects with (security_barrier) as
with reader (sees_all) as (select privileges && '{view_catalog,activate,manage_security}' from rowcast._reader)
select entity, 'table' as kind, coalesce(active, 0) as active, cardinality(rowcast._table_events()) as events,
       null as business_events, other_table
from rowcast._cataloged_tables
left join (
    select entity_id, count(*) as active
    from (select distinct entity_id, event from rowcast._activations where active) words
    group by entity_id) sent using (entity_id)
where (select sees_all from reader)
union all
select entity, 'table', count(*) filter (where active), count(*), null, null
from rowcast.catalog
where kind = 'data' and not (select sees_all from reader)
group by entity
union all
select entity, 'business events', count(*) filter (where active), count(*), string_agg(event, ' '), null
from rowcast.catalog
where kind = 'business'
group by entity;

-- These entities' activations, with the events that differ in nothing else on one line.
create or replace function rowcast._activation_groups(entities text[])
returns table (
    entity text, endpoint text, legal_entity text, events text[], words text, filters text, state text,
    is_own boolean, may_stop boolean)
language sql stable set search_path = pg_catalog, pg_temp as $$
    select entity, endpoint, legal_entity, events, array_to_string(events, ', '), filters,
           case when active then 'active' else 'inactive' end, is_own, is_own and active
    from (
        select entity, endpoint, legal_entity, active,
               array_agg(word order by array_position(rowcast._table_events(), word), word) as events,
               concat_ws(
                   ' ', matching, 'before ' || min(matching_before::text),
                   'watches ' || min(array_to_string(watch, ', ')), version) as filters
        from rowcast.activations, split_part(event, '.', -1) word
        where entity = any (entities)
        group by entity, endpoint, legal_entity, active, matching, version) groups
    cross join (select privileges, own_endpoints from rowcast._reader_state offset 0) reader
    -- Those of subscriptions follow these.
    cross join lateral (
        select ('activate' = any (privileges) or endpoint = any (own_endpoints)) and not endpoint ^@ 'sql.'
    ) own (is_own)
$$;

create or replace function rowcast._relation(entity text)
returns regclass
language sql stable set search_path = pg_catalog, pg_temp as $$
    select coalesce((select (shape).relation from rowcast._visible_shapes where name = entity), (
        select c.oid
        from pg_class c
        join pg_namespace n on n.oid = relnamespace
        where relkind in ('r', 'p') and rowcast._default_name(nspname, relname) = entity))
$$;

create or replace function rowcast._columns(entity text)
returns table (name text, type text, is_key boolean, treatment text)
language sql stable set search_path = pg_catalog, pg_temp as $$
    select attname::text, format_type(atttypid, atttypmod),
           exists (select from pg_index where indrelid = attrelid and indisprimary and attnum = any (indkey))
           or exists (select from rowcast.entities e where e.name = entity and attname::text = any (e.key::text[])),
           case when attname = any ((shape).hidden_columns) then 'excluded'
                else coalesce((shape).masks ->> attname, 'sent') end
    from pg_attribute
    left join (select s.shape from rowcast._visible_shapes s where s.name = entity offset 0) known on true
    where attrelid = (select rowcast._relation(entity)) and attnum > 0 and not attisdropped
    order by attnum
$$;

-- Those that are assigned to the reader, or else activated or common in the table's statistics.
create or replace function rowcast._legal_entities(subject text)
returns setof text
language plpgsql stable set search_path = pg_catalog, pg_temp as $$
begin
    return query select distinct unnest(assigned_legal_entities) from rowcast.catalog where entity = subject order by 1;
    if not found and rowcast._has_privilege('activate') then
        return query
        select legal_entity from rowcast.activations where entity = subject and legal_entity is not null
        union
        select unnest(coalesce(most_common_vals, histogram_bounds)::text::text[])
        from rowcast.entities e
        join pg_class c on c.oid = (select rowcast._relation(subject))
        join pg_namespace n on n.oid = relnamespace
        join pg_stats on (schemaname, tablename, attname) = (nspname, relname, legal_entity_column)
        where e.name = subject
        order by 1;
    end if;
end $$;

-- Where a field's hint is `all`, people type that.
create or replace function rowcast._unless_all(typed text)
returns text
language sql immutable
return case when lower(typed) <> 'all' then typed end;

-- For a form that adds one, since add_endpoint would replace it.
create or replace function rowcast._unused_endpoint_name(wanted text)
returns text
language plpgsql stable set search_path = pg_catalog, pg_temp as $$
begin
    if exists (select from rowcast.endpoints where name = wanted) then
        perform rowcast._refuse(format('there is an endpoint %L already', wanted), 'Edit it, or choose another name.');
    elsif rowcast._has_privilege('manage_endpoints') then
        perform rowcast._refuse(format('there is a listener %L already', wanted), 'Choose another name.')
        from rowcast.listeners
        where name = wanted;
    end if;
    return wanted;
end $$;

-- Without an entity, whatever has the text as its key, its control number or its correlation id.
create or replace function rowcast._search(entity text, key text, text text)
returns table (control_number bigint, "time" timestamptz, event text, endpoint text, outcome text, detail text)
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
    if entity is not null then
        return query select * from rowcast.trace(entity, key::jsonb, most => 100);
        return;
    elsif text ~ '^\d{13,18}$' then
        return query select * from rowcast.trace(number => text::bigint);
    end if;
    if not found and text is not null then
        return query
        select * from rowcast.trace(correlation_id => text, most => 100)
        union
        select * from rowcast.trace(key => rowcast._typed_key(text), most => 100);
    end if;
end $$;

-- The newest entries below `below`, as many as can be counted at once; and where to go on if there are older ones.
create or replace function rowcast._error_window(below bigint, out since bigint, out through bigint, out older bigint)
language sql stable set search_path = pg_catalog, pg_temp as $$
    select oldest, newest, case when oldest > (select min(id) from rowcast._error_ids) then oldest end
    from (
        select max(id) - 19999, max(id) from rowcast._error_ids where id < coalesce(below, 9e18::bigint)
    ) ids (oldest, newest)
$$;

create or replace function rowcast._error_groups(below bigint)
returns table (endpoint text, cause text, entries bigint, retrying bigint, last_attempt_at timestamptz)
language plpgsql stable set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan as $$
declare
    ids constant record := rowcast._error_window(below);
begin
    return query
    select c.endpoint, rowcast._cause_group(c.cause), sum(c.entries)::bigint, sum(c.retrying)::bigint, max(c.last)
    from (
        select r.endpoint, r.cause, count(*) as entries, count(*) filter (where r.state = 'retrying') as retrying,
               max(r.last_attempt_at) as last
        from rowcast.errors r
        where r.id between ids.since and ids.through
        group by 1, 2) c
    group by 1, 2;
end $$;

-- A confirmation, and in `pinned` the moment that _chosen_errors then goes by.
create or replace function rowcast._confirm_errors(chosen_endpoint text, chosen_cause text, is_resend boolean)
returns table (lines text[], stamp text, pinned jsonb)
language sql stable set search_path = pg_catalog, pg_temp as $$
    select array_remove(array[
               concat(
                   to_char(coalesce(sum(entries - case when is_resend then retrying else 0 end), 0), 'FM999,990'),
                   ' entries',
                   ' of ' || chosen_endpoint,
                   case when older is not null then ' among the newest 20,000, and all older ones like them,' end,
                   case when is_resend then ' will be sent again.' else ' will be lost.' end),
               'Their cause is: ' || chosen_cause,
               case when is_resend then 'Entries that are still being retried are left out.' end,
               'Those that are logged after this page was opened stay.'], null),
           '',
           jsonb_build_object('through', through, 'at', now())
    from rowcast._error_window(null)
    left join rowcast._error_groups(null)
        on endpoint = coalesce(chosen_endpoint, endpoint) and cause = coalesce(chosen_cause, cause)
    group by through, older
    having count(entries) > 0 or older is not null
$$;

create or replace function rowcast._chosen_errors(
    chosen_endpoint text, chosen_cause text, pinned jsonb, is_resend boolean)
returns bigint[]
language sql stable set search_path = pg_catalog, pg_temp as $$
    select array(
        select id
        from rowcast.errors
        where id <= (pinned -> 'through')::bigint
          and endpoint = coalesce(chosen_endpoint, endpoint)
          and (not is_resend or state = 'failed' and last_attempt_at <= (pinned ->> 'at')::timestamptz)
          and (chosen_cause is null or rowcast._cause_group(cause) = chosen_cause)
        order by id)
$$;

create or replace view rowcast._batch_ends with (security_barrier) as
select p.name as endpoint, e.name as entity, w.last_number, w.events
from rowcast._waiting w
join rowcast._endpoints p on p.id = w.endpoint_id
join rowcast._entities e on e.id = w.entity_id
where (select privileges from rowcast._reader) @> '{manage_endpoints}' or pg_has_role(p.owner, 'usage');

-- A lane's next events. It unpacks only the batches that hold them, so it answers at once however many wait.
create or replace function rowcast._backlog_page(lane_endpoint text, lane_entity text, after bigint, most integer)
returns setof rowcast._visible_backlog
language plpgsql stable set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan as $$
declare
    -- The first batch may have had most of its events on the last page, so it is not counted.
    through constant bigint := (
        select max(last_number)
        from (
            select last_number, sum(events) over earlier - events - first_value(events) over earlier as before
            from (
                select last_number, events
                from rowcast._batch_ends
                where endpoint = lane_endpoint and entity = lane_entity and last_number > after
                order by last_number
                limit most + 1) next
            window earlier as (order by last_number rows unbounded preceding)) counted
        where before < most);
    last bigint;
begin
    -- Reading a payload costs far more than unpacking it.
    last := (
        select max(control_number)
        from (
            select control_number
            from rowcast._visible_backlog
            where endpoint = lane_endpoint and entity = lane_entity
              and batch_end > after and batch_end <= through and control_number > after
            order by control_number
            limit most) page);
    return query
    select *
    from rowcast._visible_backlog
    where endpoint = lane_endpoint and entity = lane_entity
      and batch_end > after and batch_end <= through and control_number > after and control_number <= last
    order by control_number;
end $$;
