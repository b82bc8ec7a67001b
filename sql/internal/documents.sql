-- Reads a view's documents, compares them with what was last sent, and puts those that differ in the stream.
--
-- Invariant: one transaction at a time reads for a reading, and commits its digests together with its signals. So the
-- stream has each key's states in the order in which they were read, and a digest is that of the last one there.
--
-- A reading is what is known of an entity's documents since it was activated, or since a tail began. Until its
-- `known_from`, a key may have a document and no digest, or a first digest that was read after a change still to be
-- marked. Such an early mark always sends.

-- A function's name follows from its text, so that no call gets another one's answer.
create or replace function rowcast._reader_name(view rowcast._views, name text)
returns text
language sql stable
return format('view_%s_%s_%s', (view).entity_id, name, left(md5((view).statements ->> name), 12));

-- Makes one of the functions that read with the rights of the view's reader, and returns the statement that calls it.
create or replace function rowcast._reader_call(view rowcast._views, name text)
returns text
language plpgsql as $$
declare
    role constant regrole := coalesce(view.read_by, rowcast._installer());
    form record;
begin
    if not exists (select from pg_class where (oid, relowner) = ((view.analysis ->> 'view')::oid, view.owner)) then
        perform rowcast._refuse('the view has just changed', 'Try again.', 'lock_not_available');
    end if;
    select *
    into form
    from (values
        ('near_keys', 'jsonb, integer', '$1, $2', 'text, jsonb, text[]'),
        ('all_keys', 'jsonb', '$1', 'text, integer, boolean'),
        ('page', 'integer, text[]', '$1, $2', 'text'),
        ('documents', 'text[]', '$1', 'bigint, bigint, text, text')) forms (form_name, parameters, arguments, result)
    where form_name = name;
    perform rowcast._generate_definer(
        format('%s(%s, runs_as name)', rowcast._reader_name(view, name), form.parameters),
        'setof record',
        format('set search_path = pg_catalog, %s pg_temp ', case name when 'documents' then 'public,' end) ||
        'set row_security = off set enable_seqscan = off set jit = off '
        'set plan_cache_mode = force_generic_plan set lock_timeout = 150 ' || rowcast._stream_text_settings(),
        view.statements ->> name,
        role);
    return format(
        'select * from rowcast_handlers.%s(%s, %L) as answer (%s)',
        rowcast._reader_name(view, name), form.arguments, pg_get_userbyid(role),
        (select string_agg(format('c%s %s', place, type), ', ')
         from string_to_table(form.result, ', ') with ordinality types (type, place)));
end $$;

-- Such a statement is rolled back once it has answered, which undoes whatever the view's code has set, written or left
-- for the commit.
create or replace function rowcast._answer_to(statement text, first anyelement, second anycompatible)
returns setof record
language plpgsql as $$
begin
    return query execute statement using first, second;
    raise sqlstate 'RCUND';
exception when sqlstate 'RCUND' then
    return;
end $$;

create or replace function rowcast._root_keys(view rowcast._views, after text, most integer)
returns text[]
language plpgsql as $$
begin
    return array(
        select key
        from rowcast._answer_to(rowcast._reader_call(view, 'page'), most, rowcast._key_values(view, after))
             answer (key text));
end $$;

create or replace function rowcast._key_values(view rowcast._views, key text)
returns text[]
language sql immutable strict
return case cardinality((view).key) when 1 then array[key] else array(select json_array_elements_text(key::json)) end;

-- Whether trying again may help, whatever the keys.
create or replace function rowcast._is_passing(code text)
returns boolean
language sql immutable
return left(code, 2) in ('08', '40', '57', '58') or code in ('53000', '53100', '55P03');

-- A row for each key: its document, if it has one, or why it cannot be read. Failing keys are found by halving.
create or replace function rowcast._documents_of(statement text, keys text[])
returns table (place bigint, matches bigint, document text, kept text, failure text)
language plpgsql as $$
declare
    began constant timestamptz := clock_timestamp();
    half constant integer := cardinality(keys) / 2;
begin
    begin
        return query
        select *, null::text from rowcast._answer_to(statement, keys, 0) d (a bigint, b bigint, c text, d text);
        return;
    exception
        when query_canceled then
            -- The statement's time may have gone to waiting for its turn.
            if cardinality(keys) <> 1 or clock_timestamp() < began + interval '5 seconds' then
                raise;
            end if;
            failure := 'it takes too long';
        when assert_failure or others then
            if rowcast._is_passing(sqlstate) or keys = '{}' then
                raise;
            end if;
            failure := sqlerrm;
    end;
    -- Raises if the view fails without any key.
    perform rowcast._documents_of(statement, '{}');
    if half = 0 then
        return query select 1::bigint, 0::bigint, null::text, null::text, failure;
    else
        return query select * from rowcast._documents_of(statement, keys[:half]);
        return query
        select d.place + half, d.matches, d.document, d.kept, d.failure
        from rowcast._documents_of(statement, keys[half + 1:]) d;
    end if;
end $$;

create or replace function rowcast._failure_opening()
returns text
language sql immutable
return 'the view fails for this key: ';

-- The view of a reading, unless that has ended or the view cannot be followed.
create or replace function rowcast._view_of(reading bigint)
returns rowcast._views
language plpgsql stable as $$
begin
    return (
        select v
        from rowcast._readings r
        join rowcast._views v using (entity_id)
        where r.id = reading
          and v.problem is null
          and (v.reading_id = r.id or exists (select from rowcast._tails t where t.reading_id = r.id)));
end $$;

-- Waits for the reading's turn. Null if it has ended.
create or replace function rowcast._lock_reading(target bigint)
returns rowcast._readings
language plpgsql set lock_timeout = '15s' as $$
declare
    reading rowcast._readings;
begin
    select * into reading from rowcast._readings where id = target for no key update;
    update rowcast._readings set fault = null where id = target and reading.fault is not null;
    return reading;
end $$;

-- `view` must have been read in the reading's turn, or an older one's documents could follow a newer one's.
-- `origin` has the `lsn` of the first change that marked these keys, the changes' `contexts`, and the endpoints that
-- they were `suppressed_for`. For each key, `contexts` has the place of its own, and `are_new` whether the root's row
-- was inserted. Only the `allowed` outcomes are acted on. With `most_bytes`, documents up to that size are returned,
-- and the last one's key if more were left.
--
-- A digest is null if some endpoint was not sent that state, and empty if some endpoint was not sent its deletion.
-- Either may have hidden another change that is still to be marked.
create or replace function rowcast._compare(
    view rowcast._views,
    reading rowcast._readings,
    origin jsonb,
    keys text[],
    contexts integer[] default null,
    are_new boolean[] default null,
    allowed text[] default null,
    most_bytes integer default 0,
    out has_sent boolean,
    out has_failed boolean,
    out documents text[],
    out cut_after text)
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off set work_mem = '16MB' as $$
declare
    is_early constant boolean := origin ? 'lsn' and ((origin ->> 'lsn')::pg_lsn <= reading.known_from) is not false;
    is_first_look constant boolean := not origin ? 'lsn' and reading.known_from is null;
    is_partial constant boolean := coalesce(origin -> 'suppressed_for' <> '[]', false);
    head constant text := view.head || jsonb_build_object(
        'reading_id', reading.id,
        'contexts', coalesce(origin -> 'contexts', '[]'),
        'suppressed_for', coalesce(origin -> 'suppressed_for', '[]'));
    statement constant text := rowcast._reader_call(view, 'documents');
begin
    with compared as materialized (
        select r.place, k.key, r.document, r.kept, d.address, d.skipped, now.digest,
               case when r.matches > 1 then 'it has several rows' else r.failure end as failure,
               case when (d.is_first and is_early and d.digest = now.digest) is not true then d.kept end as was,
               case
                   when r.failure is not null or r.matches > 1 then 'failed'
                   when r.document is null then case
                       when d.address is not null or is_early and are_new[r.place] is not true then 'deleted' end
                   when d.address is null and is_first_look then 'first'
                   when is_early and (d.address is null or d.is_first)
                       then case when are_new[r.place] then 'created' else 'updated' end
                   when d.address is null or d.digest = '' or d.digest is null and are_new[r.place] then 'created'
                   when d.digest is distinct from now.digest then 'updated'
                   when d.kept is distinct from r.kept then 'kept'
               end as outcome
        from rowcast._documents_of(statement, keys) r
        join unnest(keys) with ordinality k (key, place) using (place)
        cross join lateral (
            select substr(sha256(convert_to(r.document, getdatabaseencoding())), 1, 16) offset 0) now (digest)
        left join lateral (
            select ctid as address, * from rowcast._documents where reading_id = reading.id and key = k.key offset 0
        ) d on true
    ), acted_on as not materialized (
        select *, case
            when outcome = 'failed' then null
            when not is_partial or outcome in ('first', 'kept') then digest
            when outcome = 'deleted' then '' end as new_digest
        from compared
        where outcome = any (allowed) or allowed is null and outcome is not null
    ), removed as (
        delete from rowcast._documents
        where ctid = any (array(select address from acted_on where outcome = 'deleted' and not is_partial))
    ), changed as (
        update rowcast._documents d
        set digest = a.new_digest,
            kept = case when a.outcome in ('deleted', 'failed') then d.kept else a.kept end,
            is_first = d.is_first and a.outcome = 'kept',
            skipped = case
                when a.outcome in ('kept', 'failed') then d.skipped
                when is_partial and d.kept is not null then jsonb_build_object(
                    'was', coalesce(d.skipped -> 'was', d.kept::jsonb),
                    'endpoints', array(
                        select distinct jsonb_array_elements(
                            (origin -> 'suppressed_for') || coalesce(d.skipped -> 'endpoints', '[]')))) end
        from acted_on a
        where d.ctid = a.address and (a.outcome <> 'deleted' or is_partial)
    ), added as (
        insert into rowcast._documents (reading_id, is_first, key, digest, kept)
        select reading.id, outcome = 'first', key, new_digest, kept
        from acted_on
        where address is null and outcome not in ('deleted', 'failed')
    ), signals as (
        select rowcast._signal('documents', head, string_agg(line, ''))
        from (
            select line, sum(octet_length(line)) over (rows unbounded preceding) / 262144 as part
            from acted_on, lateral (
                select concat(
                    row(outcome, contexts[place], was, skipped,
                        case when document is null or failure is not null then key end,
                        rowcast._failure_opening() || failure),
                    case when failure is null then document end)) lines (line)
            where outcome not in ('first', 'kept')) parts
        group by part)
    select (select count(*) > 0 from signals),
           exists (select from compared where failure is not null),
           array_agg(document order by place) filter (where before < most_bytes),
           case when max(before) >= most_bytes then keys[max(place) filter (where before < most_bytes)] end
    into has_sent, has_failed, documents, cut_after
    from (
        select place, document, sum(octet_length(document)) over (order by place) - octet_length(document) as before
        from compared
        where most_bytes > 0 and document is not null and failure is null) sizes;
end $$;

-- Reads some documents without keeping anything, so that a definition whose view fails or repeats keys is refused.
create or replace function rowcast._try_view(target bigint)
returns void
language plpgsql as $$
declare
    view constant rowcast._views := (select v from rowcast._views v where entity_id = target);
    began constant timestamptz := clock_timestamp();
    keys text[] := '{}'::text[];
    repeated text;
begin
    begin
        for round in 0..12 loop
            keys := rowcast._root_keys(view, keys[cardinality(keys)], 1 << round);
            select keys[place]
            into repeated
            from rowcast._documents_of(rowcast._reader_call(view, 'documents'), keys)
            where matches > 1;
            exit when found or keys = '{}' or clock_timestamp() > began + interval '200 ms';
        end loop;
        raise sqlstate 'RCUND';
    exception when sqlstate 'RCUND' or lock_not_available then
        perform rowcast._refuse(
            format('the key of %s is not unique: %s has several rows',
                   (select relation from rowcast._entities where id = target), repeated),
            'Gather them with an aggregate such as jsonb_agg, or choose another root.',
            'unique_violation')
        where repeated is not null;
    end;
end $$;

-- A backfill's chunk. What differs from its digest goes to all endpoints first, so that none is ahead of the digests.
create or replace function rowcast._open_view_chunk(entity rowcast._entities, after text[], most integer)
returns jsonb
language plpgsql as $$
declare
    reading constant rowcast._readings := rowcast._lock_reading(
        (select reading_id from rowcast._views where entity_id = entity.id));
    view constant rowcast._views := rowcast._view_of(reading.id);
    keys constant text[] := rowcast._root_keys(
        view, case cardinality(after) when 0 then null when 1 then after[1] else to_json(after)::text end, most);
    page constant record := rowcast._compare(
        view, reading, '{}', rowcast._without_repeats(keys), most_bytes => 1 << 20);
    chunk refcursor := 'chunk'::refcursor;
begin
    open chunk for select unnest(page.documents);
    return view.head || jsonb_build_object('cursor', chunk, 'page', jsonb_build_object(
        'has_failed', page.has_failed, 'is_cut', page.cut_after is not null, 'ends_at', (
        select jsonb_agg(encode(convert_to(value, pg_client_encoding()), 'hex'))
        from unnest(rowcast._key_values(view, coalesce(page.cut_after, keys[most]))) value)));
end $$;

-- A root can have several rows for a key, if the view groups them.
create or replace function rowcast._without_repeats(keys text[])
returns text[]
language sql immutable
return array(select key from unnest(keys) with ordinality k (key, place) group by key order by min(place));

-- Returns whether there is more to do at once.
create or replace function rowcast._sweep_readings()
returns boolean
language plpgsql as $$
declare
    ended constant bigint := (
        select id
        from rowcast._readings r
        where not exists (select from rowcast._views where reading_id = r.id)
          and not exists (select from rowcast._tails where reading_id = r.id)
        limit 1
        for update skip locked);
    reader regprocedure;
begin
    for reader in
        select oid
        from pg_proc
        where pronamespace = 'rowcast_handlers'::regnamespace
          and proname like 'view\_%'
          and proname not in (
              select rowcast._reader_name(v, name)
              from rowcast._views v, jsonb_object_keys(v.statements) name
              where exists (select from rowcast._readings where entity_id = v.entity_id))
    loop
        execute format('drop function %s', reader);
    end loop;
    if ended is null then
        return false;
    end if;
    delete from rowcast._documents
    where ctid = any (array(select ctid from rowcast._documents where reading_id = ended limit 20000));
    if not found then
        delete from rowcast._readings where id = ended;
        delete from rowcast._dirty where reading_id not in (select id from rowcast._readings);
    end if;
    return true;
end $$;
