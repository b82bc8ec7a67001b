-- From marks to the keys whose documents must be read. src/read/documents.rs has the daemon's side.
--
-- Invariant: a mark is followed only under a snapshot that sees its transaction, and leaves _dirty only in the
-- transaction that reads its keys or stores them there. A row of _dirty has `marks`, or `keys`, or stands for all
-- `known` keys, or for all of the root's that are `unknown`; the last two go on after `position`.

-- Those that a query cannot see yet, of transactions as the stream numbers them.
create or replace function rowcast._unseen(transactions jsonb)
returns xid8[]
language plpgsql as $$
declare
    snapshot constant pg_snapshot := pg_current_snapshot();
    next constant bigint := pg_snapshot_xmax(snapshot)::text::bigint;
begin
    return array(
        select id
        from jsonb_array_elements(transactions) short,
             lateral (select (next + (short::bigint - next)::bit(32)::integer)::text::xid8) whole (id)
        where not pg_visible_in_snapshot(id, snapshot));
end $$;

create or replace function rowcast._store_marks(batch jsonb)
returns void
language plpgsql as $$
begin
    insert into rowcast._dirty (reading_id, kind, origin, transactions, marks)
    select id, kind, batch -> 'origin', rowcast._unseen(batch -> 'transactions'), marks
    from rowcast._readings, lateral (
        select 'known', null where batch -> 'marks' ? 'all'
        union all
        select 'marks', (batch -> 'marks') - 'all' where (batch -> 'marks') - 'all' <> '{}') kinds (kind, marks)
    where id = (batch -> 'reading_id')::bigint;
end $$;

-- Reads the documents of fresh marks at once. Those of a mark that leads to many are left for _read_dirty.
create or replace function rowcast._read_marks(batch jsonb)
returns text
language plpgsql set plan_cache_mode = force_generic_plan as $$
declare
    view constant rowcast._views := rowcast._view_of((batch -> 'reading_id')::bigint);
    most_for_a_mark constant integer := 100;
    most_keys constant integer := 2000;
    near record;
    reading rowcast._readings;
begin
    if view.entity_id is null then
        return 'done';
    elsif rowcast._unseen(batch -> 'transactions') <> '{}' then
        return 'unseen';
    end if;
    with followed as materialized (
        select *, cardinality(keys) <= most_for_a_mark and sum(cardinality(keys))
            filter (where cardinality(keys) <= most_for_a_mark) over (rows unbounded preceding) <= most_keys as is_near
        from rowcast._answer_to(rowcast._reader_call(view, 'near_keys'), batch -> 'marks', most_for_a_mark + 1)
             answer (way text, mark jsonb, keys text[]))
    select array_agg(key) as keys, array_agg(context) as contexts, array_agg(is_new) as are_new, (
        select coalesce(jsonb_object_agg(way, marks), '{}')
        from (
            select way, jsonb_agg(mark) from followed where not is_near group by way
            union all
            select 'all', '[]' where batch -> 'marks' ? 'all') ways (way, marks)) as far
    into near
    from (
        select key collate "C", max((mark -> 0)::integer), bool_or((mark -> 1)::boolean)
        from followed, unnest(keys) key
        where is_near
        group by 1
        order by 2, 1) keys (key, context, is_new);
    if near.keys is not null then
        reading := rowcast._lock_reading((batch -> 'reading_id')::bigint);
        perform rowcast._compare(
            rowcast._view_of(reading.id), reading, batch -> 'origin', near.keys, near.contexts, near.are_new);
    end if;
    if near.far = '{}' then
        return 'done';
    end if;
    perform rowcast._store_marks(batch || jsonb_build_object('marks', near.far));
    return 'stored';
end $$;

-- Stores the keys that a job's marks lead to. False if that cannot be done, or more keys wait than there are documents.
create or replace function rowcast._store_keys(view rowcast._views, job rowcast._dirty)
returns boolean
language plpgsql as $$
begin
    if (select sum(size - done) from rowcast._dirty where reading_id = job.reading_id) > (
        select greatest(sum(reltuples), 20000)
        from pg_class
        where oid in (select relation from rowcast._tree(view.root)))
    then
        return false;
    end if;
    insert into rowcast._dirty (reading_id, kind, origin, size, keys, contexts, are_new)
    select job.reading_id, 'keys', job.origin, count(*), array_agg(key), array_agg(context), array_agg(is_new)
    from (
        select *, (row_number() over () - 1) / 2048 as part
        from (
            select key collate "C", max(context) as context, bool_or(is_new) as is_new
            from rowcast._answer_to(rowcast._reader_call(view, 'all_keys'), job.marks, 0)
                 answer (key text, context integer, is_new boolean)
            group by 1
            order by 1) keys) parts
    group by part
    order by part;
    return true;
exception when query_canceled or others then
    if rowcast._is_passing(sqlstate) and sqlstate <> '57014' then
        raise;
    end if;
    return false;
end $$;

-- Turns stored marks into keys, or else has all documents read. That can take long, so it does not take the reading's
-- turn.
create or replace function rowcast._expand_marks(reading bigint, target bigint)
returns void
language plpgsql as $$
declare
    view constant rowcast._views := rowcast._view_of(reading);
    job rowcast._dirty;
begin
    delete from rowcast._dirty
    where (id, reading_id, kind) = (target, reading, 'marks') and view.entity_id is not null
    returning * into job;
    if found and not rowcast._store_keys(view, job) then
        insert into rowcast._dirty (reading_id, kind, origin) values (reading, 'known', job.origin);
    end if;
end $$;

-- Reads the next `most` keys of a row of _dirty, and returns whether that gave events. One that is not the result of
-- a change only notes documents, and logs those that fail if `may_log`.
create or replace function rowcast._work_off(
    view rowcast._views, reading rowcast._readings, job rowcast._dirty, most integer, may_log boolean)
returns boolean
language plpgsql set enable_seqscan = off as $$
declare
    page text[];
    wanted text[];
    has_sent boolean;
begin
    -- One pass serves all that were requested before it begins.
    delete from rowcast._dirty
    where (reading_id, kind) = (job.reading_id, 'known')
      and (job.kind, job.position) is not distinct from ('known', null)
      and job.origin ? 'lsn'
      and id > job.id
      and position is null
      and rowcast._are_visible(transactions)
      and coalesce(job.origin -> 'suppressed_for', '[]') in ('[]', origin -> 'suppressed_for');
    page := case job.kind
        when 'keys' then job.keys[job.done + 1:job.done + most]
        when 'known' then array(
            select key
            from rowcast._documents
            where reading_id = reading.id and key >= coalesce(job.position, '') and key is distinct from job.position
            order by key
            limit most)
        else rowcast._root_keys(view, job.position, most) end;
    wanted := case job.kind
        when 'unknown' then array(
            select k.key
            from unnest(rowcast._without_repeats(page)) k (key)
            where (select true from rowcast._documents d where (reading_id, d.key) = (reading.id, k.key)) is null)
        else page end;
    has_sent := (rowcast._compare(
        view, reading, job.origin, wanted, job.contexts[job.done + 1:], job.are_new[job.done + 1:],
        case when not job.origin ? 'lsn' then array['first', 'kept', case when may_log then 'failed' end] end
    )).has_sent;
    if job.done + most < job.size then
        update rowcast._dirty set done = done + most where id = job.id;
    elsif job.kind <> 'keys' and cardinality(page) = most then
        update rowcast._dirty set position = page[most] where id = job.id;
    elsif job.kind = 'known' and job.origin ? 'lsn' then
        update rowcast._dirty set kind = 'unknown', position = null where id = job.id;
    else
        delete from rowcast._dirty where id = job.id;
        update rowcast._readings
        set known_from = pg_current_wal_insert_lsn()
        where id = reading.id and job.kind = 'unknown' and known_from is null;
    end if;
    return has_sent;
end $$;

create or replace function rowcast._are_visible(transactions xid8[])
returns boolean
language sql stable
return not exists (select from unnest(transactions) id where not pg_visible_in_snapshot(id, pg_current_snapshot()));

-- One step of what is stored. The daemon takes the oldest and the newest in turn, so that neither waits for ever.
-- Passes over all documents go one after the other.
create or replace function rowcast._read_dirty(
    target bigint, most_sent integer, most_noted integer, takes_newest boolean)
returns jsonb
language plpgsql set enable_seqscan = off as $$
declare
    reading rowcast._readings;
    view rowcast._views;
    job rowcast._dirty;
begin
    if exists (select from rowcast._dirty where reading_id = target) then
        reading := rowcast._lock_reading(target);
        view := rowcast._view_of(target);
    end if;
    if view.entity_id is null then
        return '"idle"'::jsonb;
    end if;
    select *
    into job
    from rowcast._dirty
    where id = (
        select case when takes_newest then max(id) else min(id) end
        from rowcast._dirty
        where reading_id = target and (transactions = '{}' or rowcast._are_visible(transactions)));
    if not found then
        return '"unseen"'::jsonb;
    elsif job.kind = 'marks' then
        return jsonb_build_object('expand', job.id);
    elsif job.kind = 'known' then
        select *
        into job
        from rowcast._dirty
        where reading_id = target and kind in ('known', 'unknown') and rowcast._are_visible(transactions)
        order by id
        limit 1;
    end if;
    if not job.origin ? 'lsn' then
        perform rowcast._work_off(view, reading, job, most_noted, may_log => true);
        return '"noted"'::jsonb;
    elsif not rowcast._work_off(view, reading, job, most_sent, may_log => true) then
        return '"unchanged"'::jsonb;
    end if;
    perform rowcast._signal('turn', target::text);
    return '"sent"'::jsonb;
end $$;

create or replace function rowcast._serve_documents(given jsonb)
returns jsonb
language plpgsql as $$
declare
    reading constant bigint := (given -> 'reading_id')::bigint;
begin
    case given ->> 'step'
        when 'read_marks' then return to_jsonb(rowcast._read_marks(given));
        when 'store_marks' then perform rowcast._store_marks(given);
        when 'read_dirty' then
            return rowcast._read_dirty(
                reading, (given -> 'sent')::integer, (given -> 'noted')::integer, (given -> 'takes_newest')::boolean);
        when 'expand_marks' then perform rowcast._expand_marks(reading, (given -> 'id')::bigint);
        when 'report_fault' then
            update rowcast._readings
            set fault = given ->> 'cause'
            where id = (select id from rowcast._readings where id = reading for no key update skip locked);
    end case;
    return 'null'::jsonb;
end $$;

-- Notes the first documents, or their newly kept columns, for a moment before the call that asked for them returns.
-- With its tables locked, a new reading of a small view is then exact from its first change on.
create or replace function rowcast._read_ahead(target bigint, is_new boolean)
returns void
language plpgsql as $$
declare
    view constant rowcast._views := rowcast._view_of(target);
    began timestamptz;
    job rowcast._dirty;
begin
    if view.entity_id is null or current_setting('transaction_isolation') <> 'read committed' then
        return;
    end if;
    perform rowcast._lock_table(relation, 'share', 1) from rowcast._marking_sources(view.analysis) where is_new;
    began := clock_timestamp();
    for round in 0..8 loop
        select *
        into job
        from rowcast._dirty
        where reading_id = target and not origin ? 'lsn' and (is_new or kind = 'known')
        order by id
        limit 1;
        exit when not found or clock_timestamp() > began + interval '100 ms';
        perform rowcast._work_off(view, rowcast._lock_reading(target), job, 8 << round, may_log => false);
    end loop;
    update rowcast._documents set is_first = false where reading_id = target and is_new and is_first;
    update rowcast._readings set known_from = '0/0' where id = target and is_new and known_from is not null;
exception when others then
    -- The daemon does it, and reports what fails.
    null;
end $$;

-- Resending the entry of a key that could not be read reads it again. Returns how many entries were such.
create or replace function rowcast._reread_failed(ids bigint[])
returns bigint
language plpgsql as $$
declare
    entries bigint;
begin
    with failed as (
        delete from rowcast._errors r
        using rowcast._views v
        where r.id = any (ids)
          and v.entity_id = r.entity_id
          and v.reading_id is not null
          and r.cause ^@ rowcast._failure_opening()
        returning v.reading_id, '[0, false]' || to_jsonb(array(
            select value from json_each_text(convert_from(r.payload, 'UTF8')::json -> 'key'))) as mark
    ), stored as (
        insert into rowcast._dirty (reading_id, kind, origin, marks)
        select reading_id, 'marks', jsonb_build_object('lsn', pg_current_wal_insert_lsn()),
               jsonb_build_object('root', jsonb_agg(mark))
        from (select *, row_number() over () / 1000 as part from failed) parts
        group by reading_id, part)
    select count(*) into entries from failed;
    return entries;
end $$;

-- After a gap. Positions and transactions may be another server's.
create or replace function rowcast._recover_readings()
returns void
language plpgsql as $$
begin
    delete from rowcast._dirty;
    update rowcast._readings set known_from = '0/0' where known_from is not null;
    perform rowcast._request_reading(reading_id, 'known', sends => true) from rowcast._views;
end $$;
