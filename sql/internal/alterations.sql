-- `altered`: tells consumers that a table has changed, and whether its rows have without events.
--
-- Invariant: each difference between the catalogs and what was last seen of them is told once, by whoever first sees
-- it: the guard inside the DDL, or the daemon's check. In doubt, values count as changed.

-- `revalued` has the numbers of the columns whose values changed. `cause` says why all may have.
-- A truncate of every partition may have been one of the table, which only the stream can tell.
create or replace function rowcast._signal_altered(
    entity rowcast._entities,
    before jsonb,
    revalued text[],
    cause text,
    unless_truncated boolean default false,
    is_redefined boolean default false)
returns void
language plpgsql as $$
declare
    present constant jsonb := (select columns from rowcast._table_states where entity_id = entity.id);
    shape constant rowcast._entity_shapes := rowcast._shape(entity);
    hidden constant text[] := shape.hidden_columns;
    is_dropped constant boolean := not exists (select from pg_class where oid = entity.relation);
    data jsonb;
begin
    perform rowcast._reread_views_of(
        entity.id,
        case when cause is null then array(select present -> number ->> 'name' from unnest(revalued) number) end)
    where cause is not null or revalued <> '{}';
    -- By pinned version, with 0 for the one that follows the table.
    select jsonb_object_agg(pin, jsonb_strip_nulls(jsonb_build_object(
        'columns', coalesce(columns, '[]'), 'values_changed', values_changed, 'dropped', nullif(is_dropped, false))))
    into data
    from (
        select distinct coalesce(version, 0) from rowcast._activations where entity_id = entity.id and active
    ) pins (pin)
    cross join lateral (
        select jsonb_agg(jsonb_build_object(
                   'name', name, 'type', case when shape.masks ? (now ->> 'name') then 'text' else now ->> 'type' end
               ) order by number::integer) filter (where now is not null) as columns,
               cause is not null or bool_or(number = any (revalued)) is true as values_changed,
               bool_or(now -> 'type' is distinct from was -> 'type' or pin = 0 and now -> 'name' <> was -> 'name')
                   as is_reshaped
        from (
            select key, value ->> 'name'
            from jsonb_each(coalesce(before, '{}') || present)
            where pin = 0
              and value ->> 'name' <> all (hidden)
              -- One that is dropped is no longer among the hidden.
              and (present ? key or (value ->> 'name' = any (entity.included_columns)) is not false)
            union all
            select field ->> 'attnum', field ->> 'name'
            from rowcast._versions v, jsonb_array_elements(v.fields) field
            where (v.entity_id, v.event, v.version) = (entity.id, '', pin) and field ->> 'column' <> all (hidden)
        ) seen (number, name), lateral (select present -> number, coalesce(before, present) -> number) states (now, was)
    ) changes
    where values_changed or is_reshaped or is_redefined;
    if data is null then
        return;
    end if;
    perform rowcast._signal(
        'altered', jsonb_build_object('entity_id', entity.id, 'unless_truncated', unless_truncated)::text, data::text);
    insert into rowcast._stale_lanes
    select distinct a.endpoint_id, entity.id, coalesce(cause, 'a column was given other values'),
           (select coalesce(max(id), 0) from rowcast._backfills)
    from rowcast._activations a
    join rowcast._endpoints p on p.id = a.endpoint_id and p.url <> 'sql:'
    where a.entity_id = entity.id
      and a.active
      and a.event not in ('truncated', 'altered')
      and data -> coalesce(a.version, 0)::text -> 'values_changed' = 'true'
      and not (is_dropped or unless_truncated)
    on conflict (entity_id, endpoint_id) do update
    set cause = excluded.cause, after_backfill = excluded.after_backfill;
end $$;

-- Whether a table that has joined an entity may hold rows that gave no events. ATTACH rewrites the catalog rows of a
-- table's columns, so one whose are as old as its system columns' was a partition from the start.
create or replace function rowcast._brings_rows(member oid)
returns boolean
language plpgsql as $$
begin
    return pg_relation_size(member) > 0 and not exists (
        select
        from pg_class c
        join pg_attribute own on own.attrelid = c.oid and own.attnum > 0
        join pg_attribute system on system.attrelid = c.oid and system.attnum = -1
        where c.oid = member and c.relispartition and own.xmin = system.xmin and own.cmin = system.cmin);
end $$;

-- Notes the tables under `part`, and returns how rows came or went with them.
create or replace function rowcast._note_members(entity rowcast._entities, part oid)
returns text
language plpgsql set plan_cache_mode = force_generic_plan as $$
declare
    present constant oid[] := array(
        select t.relation
        from rowcast._tree(part) t
        where (part = entity.relation or entity.relation = any (rowcast._lineage(part)))
          and (not t.is_inheritor or exists (select from rowcast._inheritors i where i.relation = t.relation)));
    cause text;
    left_tables oid[];
begin
    with recursive known as (
        select relation, ctid as place from rowcast._members where (entity_id, relation) = (entity.id, part)
        union
        select m.relation, m.ctid
        from known, lateral (select *, ctid from rowcast._members where parent = known.relation offset 0) m
        where m.entity_id = entity.id
    ), gone as (
        delete from rowcast._members
        where ctid = any (array(select place from known where relation not in (select unnest(present))))
        returning relation, filenode
    ), joined as (
        insert into rowcast._members (entity_id, relation, parent, filenode)
        select entity.id, member,
               (select min(inhparent)
                from (select inhparent from pg_inherits where inhrelid = member offset 0) parents
                where member <> entity.relation and (member = part or inhparent = any (present))),
               (select relfilenode from pg_class where oid = member)
        from (select unnest(present) except select relation from known) new (member)
        on conflict do nothing
        returning relation)
    select coalesce(
        (select min(format('%s joined it with rows', relation::regclass))
         from joined
         where rowcast._brings_rows(relation)),
        (select 'a table that held its rows was detached or dropped'
         from gone
         where filenode <> 0 and coalesce(pg_relation_size(relation), 1) > 0
         limit 1)),
        array(select relation from gone)
    into cause, left_tables;
    if left_tables <> '{}' and exists (select from rowcast._patterns) then
        perform rowcast._pass_on_private_columns(entity, oid)
        from pg_class
        where oid = any (left_tables) and not relispartition;
    end if;
    return cause;
end $$;

-- Follows an entity's switch. The states are those of _note_columns: a later one may be another's to tell.
create or replace function rowcast._tell_alterations(
    entity rowcast._entities, before rowcast._table_states, present rowcast._table_states)
returns void
language plpgsql as $$
declare
    moved record;
    cause text;
    revalued text[];
begin
    if (present.is_active and before.is_active and before.relation = present.relation) is not true then
        delete from rowcast._members where entity_id = entity.id;
        delete from rowcast._stale_lanes where entity_id = entity.id;
        perform rowcast._note_members(entity, entity.relation) where present.is_active;
        perform rowcast._signal_altered(entity, null, '{}', 'another table took its name')
        where present.is_active and before.is_active and before.relation is distinct from present.relation;
        return;
    end if;
    cause := rowcast._note_members(entity, entity.relation);
    -- VACUUM FULL gives a table a new file too, but also counts its rows, which a truncate leaves to a later ANALYZE.
    with rewritten as (
        update rowcast._members m
        set filenode = c.relfilenode, seen_at = now()
        from pg_class c, rowcast._members old
        where (old.entity_id, old.relation) = (m.entity_id, m.relation)
          and m.entity_id = entity.id
          and c.oid = m.relation
          and c.relfilenode <> m.filenode
        returning c.xmin::text as transaction, c.reltuples > 0 and (old.seen_at < greatest(
            pg_stat_get_last_analyze_time(c.oid), pg_stat_get_last_autoanalyze_time(c.oid),
            pg_stat_get_last_vacuum_time(c.oid), pg_stat_get_last_autovacuum_time(c.oid))) is not true as is_compacted)
    select count(*) as tables, count(distinct transaction) as transactions, every(is_compacted) as is_compacted
    into moved
    from rewritten;
    if present.columns <> before.columns and exists (
        select from rowcast._members where entity_id = entity.id and pg_relation_size(relation) > 0)
    then
        revalued := array(
            select key
            from jsonb_each(present.columns), lateral (select before.columns -> key) earlier (was)
            where moved.tables > 0 and value -> 'edition' is distinct from was -> 'edition'
               or not value -> 'parts' @> (was -> 'parts')
               or value ->> 'type' ~ '^timestamp' and value ->> 'type' ~ 'without' <> (was ->> 'type' ~ 'without')
               or was is null and exists (
                   select
                   from rowcast._members m
                   join pg_attribute on attrelid = m.relation and attname = value ->> 'name'
                   where m.entity_id = entity.id and atthasmissing));
    end if;
    if cause is not null or present.columns <> before.columns then
        perform rowcast._signal_altered(entity, before.columns, coalesce(revalued, '{}'), cause);
    end if;
    -- The stream has the truncate of a table that holds all of its rows itself.
    if cause is null and revalued is null and not moved.is_compacted
        and exists (select from rowcast._members where entity_id = entity.id and relation <> entity.relation)
        and present.columns = before.columns
    then
        perform rowcast._signal_altered(
            entity, null, '{}', 'a table that held its rows was truncated',
            unless_truncated => moved.transactions = 1 and moved.tables = (
                select count(*) from rowcast._members where entity_id = entity.id and filenode <> 0));
    end if;
end $$;

create or replace view rowcast._table_findings (severity, code, message, remedy) as
select 'problem', 'column_lost', format('events of %s go to the error log, because %s', e.name, s.problem),
       'Say what takes its place with set_entity, activate or define_version; then resend the events.'
from rowcast._table_states s
join rowcast._entities e on e.id = s.entity_id
where s.problem is not null
union all
select 'warning', 'table_dropped', format('the table of %s was dropped', e.name),
       'Deactivate it, unless a table of that name will come back.'
from rowcast._table_states s
join rowcast._entities e on e.id = s.entity_id
where s.relation is null
  and exists (select from rowcast._activations where entity_id = e.id and active)
  and not exists (select from rowcast._views where entity_id = e.id)
union all
select 'warning', 'values_changed', format('rows of %s changed without events: %s', e.name, s.cause),
       format('Run: rowcast backfill %L %s; or activate it again, which clears this.', e.name, p.name)
from rowcast._stale_lanes s
join rowcast._entities e on e.id = s.entity_id
join rowcast._endpoints p on p.id = s.endpoint_id
where exists (
        select from rowcast._activations a where (a.entity_id, a.endpoint_id) = (s.entity_id, s.endpoint_id) and active)
  and not exists (
        select
        from rowcast._backfills b
        join rowcast._backfill_progress using (id)
        where (b.entity_id, b.endpoint_id) = (s.entity_id, s.endpoint_id)
          and b.id > s.after_backfill
          and coalesce(b.legal_entity, b.matching::text) is null
          and finished_at is not null)
union all
select 'warning', 'inheritor_left_out',
       format('%s inherits from the table of %s, and its changes are not that entity''s', c.oid::regclass, e.name),
       'That is so for one that is unlogged, foreign, activated itself or through another parent, '
       'whose owner the installer does not inherit from, or that has no key while its parent sends only keys.'
from pg_inherits i
join pg_class c on c.oid = i.inhrelid and not c.relispartition and c.relkind in ('r', 'f') and c.relpersistence <> 't'
join rowcast._members m on m.relation = i.inhparent
join rowcast._entities e on e.id = m.entity_id
where not exists (select from rowcast._inheritors where (relation, entity_id) = (c.oid::regclass, e.id))
union all
select 'warning', 'exported',
       format('publication %I has rowcast''s tables, with stored events and passwords, '
              'and they stop a subscriber that lacks them', pubname),
       'Create it again, in one transaction with its drop, FOR TABLES IN SCHEMA with the application''s schemas.'
from pg_publication p
where puballtables
   or exists (select from pg_publication_namespace where (pnpubid, pnnspid) = (p.oid, 'rowcast'::regnamespace::oid));
