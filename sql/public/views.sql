-- The views of the configuration and of health. One that not every reader may see whole is a security barrier, and
-- filters on `current_user`. Users' own views may stand on these, so a column is only ever added, at the end.

create or replace view rowcast.activations with (security_barrier) as
select e.name as entity,
       e.name || '.' || a.event as event,
       a.legal_entity,
       p.name as endpoint,
       a.active,
       'v' || a.version as version,
       a.matching,
       nullif(a.watch, '{}') as watch,
       e.relation::text as "table",
       a.matching_before
from rowcast._activations a
join rowcast._entities e on e.id = a.entity_id
join rowcast._endpoints p on p.id = a.endpoint_id
where (select privileges from rowcast._reader) && '{monitor,view_catalog,activate,manage_endpoints}'
   or pg_has_role(p.owner, 'usage');

create or replace view rowcast.endpoints with (security_barrier) as
select name, kind, url, options, owner, state, reason, failing_since
from rowcast._endpoint_states
where not listens and ((select privileges from rowcast._reader) && '{monitor,activate,manage_endpoints}'
   or pg_has_role(owner, 'usage'));

create or replace view rowcast.settings as
select d.name, null::text as endpoint, s.value, d.default_value, d.description
from rowcast._setting_definitions d
join rowcast._effective_settings s on s.name = d.name and s.endpoint_id is null
union all
select d.name, e.name, s.value, d.default_value, d.description
from rowcast._setting_definitions d
join rowcast._settings s using (name)
join rowcast._endpoints e on e.id = s.endpoint_id;

create or replace view rowcast.subscriptions with (security_barrier) as
select e.name || '.' || s.event as event,
       s.legal_entity,
       s.handler,
       s.phase,
       case when s.phase < 100 then s.on_error end as on_error,
       coalesce(p.owner, rowcast._installer()) as subscriber,
       p.name as endpoint,
       s.paused
from rowcast._subscriptions s
join rowcast._entities e on e.id = s.entity_id
join rowcast._endpoints p on p.id = s.endpoint_id
where s.ended_at_version is null
  and ((select privileges from rowcast._reader) && '{view_catalog,activate}' or pg_has_role(p.owner, 'usage'));

create or replace view rowcast.entities as
select
    name, rowcast._category(name, category) as category, relation::text as "table",
    legal_entity_column, excluded_columns, old_row, numbers_as_strings, skip_unchanged, v.root::text, v.key,
    included_columns, masked_columns
from rowcast._entities
left join rowcast._views v on v.entity_id = id
where not business;

create or replace view rowcast.entity_sources as
select e.name as entity, source.relation::text as "table", s.way, s.columns, s.lacking_indexes
from rowcast._view_sources s
join rowcast._entities e on e.id = s.entity_id
join rowcast._entities source on source.id = s.source_id
order by e.name, s.place;

create or replace view rowcast.limits as
select entity, endpoint, events, per, mode, used, mode = 'warn' and used > events as crossed, crossed_at
from rowcast._limit_use
union all
select l.pattern, p.name, l.events, l.per, l.mode, 0, false, null
from rowcast._limit_patterns l
left join rowcast._endpoints p on p.id = l.endpoint_id;

create or replace view rowcast.patterns as
select p.pattern, e.name as endpoint, p.active, p.excluding, p.events, p.legal_entity, p.matching, p.matching_before,
       p.watch, coalesce(p.owner, rowcast._installer()) as owner,
       (select count(*) from rowcast._pattern_lanes where pattern_id = p.id) as tables
from rowcast._patterns p
join rowcast._endpoints e on e.id = p.endpoint_id;

create or replace view rowcast.traffic as
select
    minute,
    events,
    latency_sum / events * interval '1 second' as mean_latency,
    latency_most * interval '1 second' as worst_latency
from rowcast._traffic;

create or replace view rowcast.listeners as
select name, url, options, state, reason, failing_since from rowcast._endpoint_states where listens;

create or replace view rowcast.gaps as
select
    b.code,
    null::text as entity,
    b.message,
    format(
        'Any change committed after %s, when the last one was read (control number %s). %s',
        date_trunc('second', c.saved_at),
        c.control_number,
        case
            when b.code in ('copy', 'slot_missing')
                then 'After a restore, consumers may also hold events for changes that this database lacks.'
        end
    ) as missing
from rowcast._stream_gaps b, rowcast._checkpoint c
union all
select
    g.code,
    e.name,
    g.message,
    coalesce(
        'Changes to ' || e.name || ' from shortly before ' || date_trunc('second', g.found_at) || '.',
        'The kinds of change that it left out meanwhile. A change of owner leaves out nothing.'
    )
from rowcast._partial_gaps g
left join rowcast._entities e on e.id = g.entity_id;

-- The backfills that would bring mirrors up to date after the present gaps.
create or replace view rowcast.gap_backfills as
select distinct a.entity, a.endpoint
from rowcast.activations a
join rowcast._endpoint_states p on p.name = a.endpoint and p.kind <> 'subscriptions'
join rowcast.gaps g on coalesce(g.entity, a.entity) = a.entity
where a.active and (a.table is not null or g.code = 'table_replaced');

create or replace view rowcast.backfills with (security_barrier) as
select b.id, e.name as entity, p.name as endpoint, b.legal_entity, b.matching, b.state,
       case
           when b.state = 'queued' then 'an earlier backfill to the endpoint comes first'
           when b.state in ('running', 'failing') then coalesce(
               (select 'the daemon is not running' where not exists (select from rowcast._running_daemon)),
               b.reason,
               (select 'the endpoint is ' || s.state
                from rowcast._endpoint_states s
                where s.name = p.name and s.state <> 'ready'))
       end as reason,
       b.rows_read, expected.rows as rows_expected, b.events,
       case
           when b.state = 'running' and b.rows_per_second is not null then ceil(least(1e12, (
               expected.rows - b.rows_read) / least(
               b.rows_per_second,
               -- A limit lets its first window through at once, so the rate so far says little.
               (select min(l.events / extract(epoch from l.per))
                from rowcast._lane_limits l
                where (l.entity_id, l.endpoint_id) = (e.id, p.id) and l.events < expected.rows)
               * b.rows_read / nullif(b.events, 0)))) * interval '1 second'
       end as time_left,
       b.requested_at, b.finished_at,
       exists (
           select
           from rowcast._batches w
           where (w.endpoint_id, w.entity_id) = (p.id, e.id)
             and w.last_number >= b.first_number
             and greatest(w.first_number, w.delivered_through + 1) <= b.through) as is_waiting,
       exists (
           select
           from rowcast._errors r
           where (r.endpoint, r.entity_id) = (p.name, e.id)
             and r.control_number between b.first_number and b.through) as has_errors
from rowcast._backfill_states b
join rowcast._entities e on e.id = b.entity_id
join rowcast._endpoints p on p.id = b.endpoint_id
cross join lateral (select greatest(b.rows_read, case when b.state <> 'done' then b.rows_expected end)) expected (rows)
where (select privileges from rowcast._reader) && '{monitor,activate,manage_endpoints}'
   or pg_has_role(p.owner, 'usage');

create or replace view rowcast.status as
select source, healthy, problems, warnings, daemon_running, slot, checkpoint_lsn, checkpoint_at, control_number,
       retained_wal_bytes, waiting, errors, storage_bytes, storage_budget_bytes
from rowcast._status;

create or replace view rowcast.lanes as
select endpoint, entity, state, reason, waiting, oldest_age, time_to_drain, daemon_running
from rowcast._lane_states;

create or replace view rowcast.privileges as
select privilege from rowcast._privileges;

create or replace view rowcast.grants as
select r.rolname as role, g.privilege
from rowcast._grants g
join pg_roles r on r.oid = g.role;

create or replace view rowcast.assignments as
select r.rolname as role, e.name || '.' || s.event as event, s.legal_entity
from rowcast._assignments s
join rowcast._entities e on e.id = s.entity_id
join pg_roles r on r.oid = s.role;

create or replace view rowcast._visible_configuration with (security_barrier) as
select document
from rowcast._configuration
where (select privileges from rowcast._reader) @> '{activate,manage_endpoints}';

create or replace function rowcast.export()
returns json
language plpgsql stable set search_path = pg_catalog, pg_temp set IntervalStyle = postgres_verbose as $$
declare
    document constant json := (select c.document from rowcast._visible_configuration c);
begin
    if document is null then
        perform rowcast._refuse(
            'the whole configuration takes the privileges activate and manage_endpoints',
            'Ask for both.',
            'insufficient_privilege');
    end if;
    return document;
end $$;
