-- What the daemon calls to read a backfill's table, a chunk at a time.

create or replace function rowcast._running_backfills()
returns jsonb
language plpgsql stable as $$
begin
    return to_jsonb(array(
        select jsonb_build_object(
            'endpoint_id', b.endpoint_id,
            'entity_id', b.entity_id,
            'legal_entity', rowcast._legal_entity_test(e, b.legal_entity),
            'conditions', b.conditions,
            'at_once', b.at_once,
            'progress', jsonb_build_object(
                'id', b.id,
                'after', coalesce(b.after, '{}'),
                'rows_read', b.rows_read,
                'events', b.events,
                'filtered', b.filtered,
                'first_number', b.first_number,
                'through', coalesce(b.through, 0),
                'done', false))
        from rowcast._backfill_states b
        join rowcast._entities e on e.id = b.entity_id
        where b.state in ('running', 'failing')
          and b.endpoint_id not in (select id from rowcast._awaiting_endpoints)));
end $$;

create or replace function rowcast._backfill_start(backfill bigint)
returns jsonb
language plpgsql as $$
declare
    entity constant rowcast._entities := (
        select e
        from rowcast._entities e
        join rowcast._backfills b on e.id = b.entity_id
        where b.id = backfill);
begin
    perform rowcast._check_backfill(entity, endpoint_id, legal_entity) from rowcast._backfills where id = backfill;
    return jsonb_build_object(
        'table', entity.relation::oid::bigint,
        'key', array(select name from rowcast._reading_key(entity)),
        'is_view', rowcast._is_view(entity.id),
        'snapshot', rowcast._snapshot());
end $$;

-- The statements that are writing to a table now, and so could be in the middle of their commit.
create or replace function rowcast._writers(root oid)
returns jsonb
language plpgsql as $$
begin
    return to_jsonb(array(
        select distinct jsonb_build_array(l.pid, concat(l.virtualtransaction, a.query_start))
        from pg_locks l
        left join pg_stat_activity a using (pid)
        where l.database = (select oid from pg_database where datname = current_database())
          and l.granted
          and l.relation in (select t.relation from rowcast._tree(root) t)
          and l.mode in ('RowExclusiveLock', 'AccessExclusiveLock')
          and (a.state like 'idle%') is not true));
end $$;

-- The columns of a chunk. One that no event shows is not read.
create or replace function rowcast._chunk_columns(entity rowcast._entities)
returns table (name name, value text, type text)
language plpgsql stable as $$
declare
    unread constant name[] := array(
        select unnest(rowcast._hidden_columns(entity))
        except select entity.legal_entity_column
        except select k.name from rowcast._reading_key(entity) k);
begin
    return query
    select attname,
           format(case when attname = any (unread) then 'null::text as %I' else 't.%I' end, attname),
           case when attname = any (unread) then 'text' else format_type(atttypid, atttypmod) end
    from rowcast._streamed_columns(entity.relation);
end $$;

-- A query for the first $1 rows, or with `continues` for those whose key follows $2, $3 and so on. Comparing whole rows
-- would look operators up by name, and might miss the index's.
create or replace function rowcast._page_query(
    source text, columns text, ordered_by jsonb, output text, continues boolean)
returns text
language plpgsql stable as $$
begin
    return (
        with key as (
            select *
            from jsonb_to_recordset(ordered_by) k (place bigint, term text, less text, equal text, greater text)
        ), ending (text) as (
            select format('order by %s limit $1', string_agg(term || ' using ' || less, ', ' order by place)) from key
        ), ranges (condition) as (
            select 'true' where not continues
            union all
            select (
                select string_agg(
                    format('%s %s $%s', term, case when place < last.place then equal else greater end, place + 1),
                    ' and ')
                from key
                where place <= last.place)
            from key last
            where continues
        )
        select format(
            'select %s from (%s) t %s',
            output,
            string_agg(
                format('(select %s from %s t where %s %s)', columns, source, condition, ending.text), ' union all '),
            ending.text)
        from ranges, ending
        group by ending.text);
end $$;

-- The text of a function that returns the first $1 rows after the key $2. `key` has the rows of _index_key.
create or replace function rowcast._paging_statements(source text, columns text, key jsonb, output text default '*')
returns text
language sql stable
return format(
    'if $2 is null then return query execute %L using $1; return; end if; return query execute %L using $1, %s;',
    rowcast._page_query(source, columns, key, output, continues => false),
    rowcast._page_query(source, columns, key, output, continues => true),
    (select string_agg(format('$2[%s]::%s', coalesce(part, place), type), ', ' order by place)
     from jsonb_to_recordset(key) k (place bigint, part bigint, type text)));

-- Planning and running a query can run functions that the table's owner chose, so both happen with that role's rights.
-- The function's text is its query, so it is made again whenever the table has changed.
create or replace function rowcast._generate_reader(job rowcast._backfills, entity rowcast._entities)
returns regrole
language plpgsql as $$
declare
    role constant regrole := coalesce(job.read_by::oid, (select relowner from pg_class where oid = entity.relation));
    inheritors constant oid[] := array(select relation from rowcast._inheritors where entity_id = entity.id order by 1);
begin
    perform rowcast._generate_definer(
        format('backfill_%s(integer, text[], runs_as name)', job.id),
        'setof record',
        'set search_path = pg_catalog, pg_temp set row_security = off set enable_seqscan = off '
        'set lock_timeout = 150',
        rowcast._paging_statements(
            case when inheritors = '{}' then rowcast._only(entity.relation) else format(
                '(select * from %s where tableoid = any (%L::oid[]))',
                entity.relation, entity.relation::oid || inheritors) end,
            (select string_agg(value, ', ') from rowcast._chunk_columns(entity)),
            (select jsonb_agg(k) from rowcast._reading_key(entity) k)),
        role);
    return role;
end $$;

-- The lock keeps the table's shape until the chunk's mark commits.
create or replace function rowcast._open_table_chunk(
    job rowcast._backfills, entity rowcast._entities, after text[], most integer)
returns jsonb
language plpgsql as $$
declare
    chunk refcursor := 'chunk'::refcursor;
begin
    open chunk scroll for execute format(
        'select * from rowcast_handlers.backfill_%s($1, $2, $3) as t (%s)',
        job.id, (select string_agg(format('%I %s', name, type), ', ') from rowcast._chunk_columns(entity)))
    using most, nullif(after, '{}'), pg_get_userbyid(rowcast._generate_reader(job, entity));
    -- The reader runs at the first step. Here, unlike in the daemon's FETCH, PostgreSQL refuses any change of role.
    move next from chunk;
    -- A plain SET inside the reader outlasts it, and would choose the functions of what follows here.
    perform pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
    move prior from chunk;
    return (
        select jsonb_build_object(
            'cursor', chunk,
            'columns', jsonb_agg(jsonb_build_array(attname, atttypid::bigint) order by attnum),
            'description', rowcast._describe(entity.relation, array_agg(atttypid)))
        from rowcast._streamed_columns(entity.relation));
end $$;

-- Opens the cursor `chunk`, and describes it.
create or replace function rowcast._open_chunk(given jsonb)
returns jsonb
language plpgsql set lock_timeout = '150ms' as $$
declare
    job constant rowcast._backfills := (select b from rowcast._backfills b where id = (given -> 'id')::bigint);
    entity constant rowcast._entities := (select e from rowcast._entities e where id = job.entity_id);
    is_view constant boolean := rowcast._is_view(entity.id);
    snapshot constant jsonb := rowcast._snapshot();
    after constant text[] := array(
        select convert_from(decode(hex, 'hex'), pg_client_encoding())
        from jsonb_array_elements_text(given -> 'after') hex);
    most integer := (given -> 'rows')::integer;
    opened jsonb;
begin
    perform rowcast._check_backfill(entity, job.endpoint_id, job.legal_entity);
    if not is_view then
        execute format('lock table only %s in access share mode', entity.relation);
    end if;
    if rowcast._key_signature(entity) <> job.key_signature then
        perform rowcast._refuse(
            format('the key of %s has changed', entity.name),
            'Cancel this backfill, and start another.');
    end if;
    -- Live changes queue behind a chunk, so it must be a small part of what any limit allows.
    if exists (select from rowcast._limits) then
        select least(most, min(events / case when is_shared then at_once else 1 end) / 8 + 1)
        into most
        from rowcast._lane_limits, (select at_once from rowcast._backfill_states where id = job.id) running
        where (entity_id, endpoint_id) = (entity.id, job.endpoint_id);
    end if;
    if is_view then
        opened := rowcast._open_view_chunk(entity, after, most);
    else
        opened := rowcast._open_table_chunk(job, entity, after, most);
    end if;
    return opened || jsonb_build_object(
        'transaction', pg_current_xact_id()::xid::text::bigint,
        'snapshot', snapshot,
        'table', entity.relation::oid::bigint,
        'most_rows', most);
end $$;

create or replace function rowcast._mark_chunk(numbers integer)
returns void
language plpgsql as $$
begin
    perform rowcast._refuse_work_at_commit(), rowcast._signal('chunk', numbers::text);
end $$;

create or replace function rowcast._report_backfill(given jsonb)
returns void
language plpgsql as $$
begin
    insert into rowcast._backfill_progress as p (id, reason, is_failing)
    select * from jsonb_to_record(given) report (id bigint, reason text, is_failing boolean)
    on conflict (id) do update
    set reason = excluded.reason, is_failing = excluded.is_failing
    where p.reason is distinct from excluded.reason;
end $$;

create or replace function rowcast._save_backfills(saved jsonb)
returns void
language plpgsql as $$
begin
    insert into rowcast._backfill_progress as p
        (id, after, rows_read, events, filtered, first_number, through, finished_at)
    -- The last key may be a private value.
    select id, case when not done then after end, rows_read, events, filtered, first_number, through,
           case when done then now() end
    from jsonb_to_recordset(saved) s (
        id bigint, after text[], rows_read bigint, events bigint,
        filtered boolean, first_number bigint, through bigint, done boolean)
    on conflict (id) do update
    set (after, rows_read, events, filtered, first_number, through, finished_at, saved_at)
            = (excluded.after, excluded.rows_read, excluded.events, excluded.filtered,
               excluded.first_number, excluded.through, excluded.finished_at, now()),
        -- Averaged over about the last ten seconds.
        rows_per_second = (
            select coalesce(p.rows_per_second + least(seconds / 10, 1) * (rate - p.rows_per_second), rate)
            from greatest(extract(epoch from now() - p.saved_at)::float8, 0.001) seconds,
                 greatest((excluded.rows_read - p.rows_read) / seconds, 0.001) rate);
    -- So that the next one starts at once.
    perform rowcast._wake_daemon() where saved @> '[{"done": true}]';
end $$;

create or replace function rowcast._sweep_backfills()
returns void
language plpgsql as $$
declare
    reader regprocedure;
begin
    for reader in
        select p.oid
        from pg_proc p
        where proname like 'backfill\_%'
          and pronamespace = 'rowcast_handlers'::regnamespace
          and proname not in (
              select 'backfill_' || id
              from rowcast._backfill_states
              where state not in ('done', 'cancelled'))
    loop
        execute format('drop function %s', reader);
    end loop;
end $$;
