-- What a switch of a view's entity works out: its queries, what marks its keys, and whether documents must be read
-- again.

-- Each source, with the tables that its changes come from, and the columns that count. Null stands for all.
create or replace function rowcast._marking_sources(analysis jsonb)
returns table (relation regclass, tables oid[], columns name[], ways jsonb)
language plpgsql stable as $$
begin
    return query
    select source::regclass,
           source || array(
               select oid from pg_class where oid = any (rowcast._descendants(array[source])) and not relispartition),
           (select case when every(attnum is not null) is not false
                        then coalesce(array_agg(attname order by attnum), '{}') end
            from jsonb_array_elements(analysis -> 'used' -> source::text) number
            left join rowcast._streamed_columns(source) on attnum = number::smallint),
           jsonb_agg(distinct jsonb_build_object('id', way -> 'id', 'columns', rowcast._way_columns(analysis, way)))
    from jsonb_array_elements(analysis -> 'ways') way, lateral (select (way ->> 'table')::oid) tables (source)
    group by source
    order by source;
end $$;

-- Why a view that could be analysed cannot be followed now.
create or replace function rowcast._view_obstacle(analysis jsonb, is_in_use boolean)
returns text
language plpgsql stable as $$
begin
    return (
        with sources as (select * from rowcast._marking_sources(analysis))
        select format('its root has no index that begins with the key. Run: CREATE INDEX ON %s (%s)',
                      min(attrelid)::regclass, string_agg(quote_ident(attname), ', '))
        from jsonb_array_elements(analysis -> 'key') origin, rowcast._origin_attribute(origin)
        having not exists (select from rowcast._indexed_key(analysis))
        union all
        select format('it %s. %s', o.cause, o.remedy) from sources s, rowcast._source_obstacle(s.relation) o
        union all
        select format('a way starts from %s.%I, %s', s.relation, start, cause)
        from sources s
        join rowcast._entities e using (relation)
        cross join lateral (select jsonb_path_query(s.ways, '$[*].columns[*]') #>> '{}') marked (start)
        cross join lateral (values
            (start not in (select attname from rowcast._streamed_columns(s.relation)),
             'a generated column that PostgreSQL does not send. Join by ordinary columns'),
            (start <> all (rowcast._key_columns(s.relation))
                 and (e.old_row = 'key' or (rowcast._obstacles(s.relation)).to_full is not null),
             'whose old values PostgreSQL does not send. That table needs old_row => ''full''')) checks (failed, cause)
        where failed
        union all
        select format('%s is not in the publication. See rowcast doctor', member::regclass)
        from sources, unnest(tables) member
        where is_in_use and not exists (select from rowcast._memberships m where m.relation = member)
        limit 1);
end $$;

create or replace function rowcast._request_reading(reading bigint, kind text, sends boolean)
returns void
language plpgsql as $$
begin
    insert into rowcast._dirty (reading_id, kind, origin)
    select reading, kind, case when sends then jsonb_build_object('lsn', pg_current_wal_insert_lsn()) else '{}' end
    where reading is not null;
end $$;

-- For when a table's rows have changed without a trace in the stream: all of them, or the given columns.
create or replace function rowcast._reread_views_of(source bigint, names name[])
returns void
language plpgsql as $$
begin
    perform rowcast._request_reading(reading_id, 'known', sends => true)
    from rowcast._views
    where entity_id in (
        select entity_id from rowcast._view_sources where source_id = source and (columns && names) is not false);
end $$;

-- The columns that are read, and those of them whose last values are kept.
create or replace function rowcast._document_columns(entity rowcast._entities, out shown name[], out kept name[])
language plpgsql stable as $$
begin
    select array_agg(attname order by attnum),
           coalesce(array_agg(attname order by attnum) filter (
               where entity.old_row = 'full' or attname = entity.legal_entity_column or exists (
                   select
                   from rowcast._activations a, rowcast._filtered_columns(a) used
                   where entity_id = entity.id and active and used.name = attname)), '{}')
    into shown, kept
    from pg_attribute
    where attrelid = entity.relation
      and (attname <> all (rowcast._hidden_columns(entity)) or attname = entity.legal_entity_column);
end $$;

create or replace function rowcast._compiled(entity rowcast._entities, inout view rowcast._views)
language plpgsql stable as $$
declare
    columns constant record := rowcast._document_columns(entity);
    whole text;
begin
    view.problem := coalesce(view.unanalysed, rowcast._view_obstacle(view.analysis, rowcast._is_in_use(entity.id)));
    if view.problem is not null then
        view.sources := '[]'::jsonb;
        view.coverage := null;
        return;
    end if;
    select array_agg(view_name order by part),
           string_agg(regexp_replace(type, '^(small|big)int$', 'integer'), ',' order by part)
    into view.key, view.key_types
    from rowcast._indexed_key(view.analysis);
    view.kept := columns.kept;
    view.told := view.analysis ->> 'definition';
    view.statements := rowcast._reader_statements(view.analysis, columns.shown, columns.kept);
    select jsonb_build_object(
        'entity_id', entity.id,
        'columns', jsonb_agg(jsonb_build_array(attname, atttypid::bigint) order by attnum),
        'description', rowcast._describe(entity.relation, array_agg(atttypid))
            || jsonb_build_object('key', view.key, 'as_of', null))
    into view.head
    from pg_attribute
    where attrelid = entity.relation and attname = any (columns.shown);
    whole := concat(
        view.analysis -> 'definition', view.head -> 'columns', view.read_by::oid,
        array(select place from rowcast._indexed_key(view.analysis)));
    select jsonb_agg(jsonb_build_object('tables', tables::bigint[], 'columns', s.columns, 'ways', ways)),
           md5(concat(whole, jsonb_agg(jsonb_build_array(
               jsonb_path_query_array(ways, '$[*].id'),
               array(select oid from rowcast._memberships m where m.relation::oid = any (tables) order by oid),
               -- A whole row shows its columns' names too.
               case when s.columns is null
                    then jsonb_path_query_array(rowcast._column_states(relation), '$.*.name') end))))
    into view.sources, view.coverage
    from rowcast._marking_sources(view.analysis) s;
end $$;

-- Fills in what entity_sources shows.
create or replace function rowcast._describe_ways(view rowcast._views)
returns void
language plpgsql as $$
begin
    update rowcast._view_sources s
    set (way, columns, lacking_indexes) = (described.way, described.columns, described.lacking)
    from (
        select place, rowcast._way_description(view.analysis, each_way.way), m.columns,
               rowcast._lacking_indexes(each_way.way)
        from jsonb_array_elements(view.analysis -> 'ways') with ordinality each_way (way, place)
        join rowcast._marking_sources(view.analysis) m on m.relation = (each_way.way ->> 'table')::oid
    ) described (place, way, columns, lacking)
    where (s.entity_id, s.place) = (view.entity_id, described.place)
      and (s.way, s.columns, s.lacking_indexes) is distinct from (described.way, described.columns, described.lacking);
end $$;

-- Returns what its consumers are to be told of although its columns may be the same: its `key` or `definition`.
create or replace function rowcast._switch_view(target bigint)
returns text
language plpgsql as $$
declare
    before rowcast._views;
    view rowcast._views;
    is_locked boolean := false;
    has_another_key boolean;
begin
    loop
        select * into before from rowcast._views where entity_id = target;
        view := rowcast._compiled((select e from rowcast._entities e where id = target), before);
        perform rowcast._describe_ways(view) where view.problem is null;
        if view is not distinct from before and rowcast._is_active(target) = (view.reading_id is not null) then
            return null;
        end if;
        exit when is_locked;
        perform from rowcast._installation for no key update;
        is_locked := true;
    end loop;
    has_another_key := view.key_types is distinct from before.key_types;
    if has_another_key or not rowcast._is_active(target) then
        view.reading_id := null;
    end if;
    if view.problem is null and view.reading_id is null and rowcast._is_active(target) then
        insert into rowcast._readings (entity_id) values (target) returning id into view.reading_id;
        perform rowcast._request_reading(view.reading_id, 'unknown', sends => false);
        -- So that the daemon follows no mark before it can see the reading.
        perform rowcast._signal('config', pg_current_xact_id()::text);
    elsif view.problem is null and (view.coverage, view.kept) is distinct from (before.coverage, before.kept) then
        perform rowcast._request_reading(
            view.reading_id, 'known', sends => view.coverage is distinct from before.coverage);
    end if;
    update rowcast._views
    set (key, key_types, kept, statements, head, sources, coverage, told, problem, reading_id) = (
        view.key, view.key_types, view.kept, view.statements, view.head, view.sources, view.coverage, view.told,
        view.problem, view.reading_id)
    where entity_id = target;
    return case when has_another_key then 'key' when view.told <> before.told then 'definition' end;
end $$;

-- Documents that differ are sent again, so their values change without events only with the key, or the view itself.
create or replace function rowcast._tell_view_alterations(
    entity rowcast._entities, before rowcast._table_states, present rowcast._table_states, changed text)
returns void
language plpgsql as $$
begin
    if before.is_active and present.is_active and (changed is not null or before.columns <> present.columns) then
        perform rowcast._signal_altered(
            entity, before.columns, '{}',
            case when present.relation is null then 'its view was dropped'
                 when changed = 'key' then 'its key has changed' end,
            is_redefined => changed is not null);
    end if;
end $$;
