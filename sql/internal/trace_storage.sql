-- Keeping the trace. It has the room that the backlog and the error log leave, and so never stops the reading.

create or replace function rowcast._save_trace(blocks jsonb, columns bytea[])
returns void
language plpgsql as $$
declare
    saved bigint[];
begin
    with inserted as (
        insert into rowcast._trace (first_number, last_number, format, forms, keys, correlations, details)
        select first_number, last_number, format, forms,
               columns[3 * place - 2], nullif(columns[3 * place - 1], ''), columns[3 * place]
        from rows from (
            jsonb_to_recordset(blocks) as (first_number bigint, last_number bigint, format smallint, forms jsonb)
        ) with ordinality b (first_number, last_number, format, forms, place)
        on conflict do nothing
        returning last_number)
    select array_agg(last_number) into saved from inserted;
    insert into rowcast._usage (bytes, trace)
    select 0, coalesce(sum(rowcast._trace_bytes(t)), 0) from rowcast._trace t where last_number = any (saved);
end $$;

-- Only a stored row knows its compressed size. 100 bytes stand for its other columns and its index entry.
create or replace function rowcast._trace_bytes(block rowcast._trace)
returns integer
language sql stable
return pg_column_size((block).keys) + coalesce(pg_column_size((block).correlations), 0)
    + pg_column_size((block).details) + pg_column_size((block).forms) + 100;

create or replace function rowcast._note_fate(
    endpoint bigint, entity bigint, numbers int8multirange, outcome text, detail text default null)
returns void
language plpgsql as $$
declare
    noted bigint;
begin
    if numbers <> '{}' and exists (select from rowcast._trace) then
        insert into rowcast._fates (endpoint_id, entity_id, outcome, detail, span, numbers)
        values (endpoint, entity, outcome, detail, range_merge(numbers), numbers)
        returning id into noted;
        insert into rowcast._usage (bytes, trace)
        select 0, pg_column_size(f.numbers) + 100 from rowcast._fates f where id = noted;
    end if;
end $$;

create or replace function rowcast._only_number(number bigint)
returns int8range
language sql immutable
return case when number is not null then int8range(number, number + 1) end;

create or replace function rowcast._save_fates(fates jsonb)
returns void
language plpgsql as $$
begin
    perform rowcast._note_fate(endpoint_id, entity_id, range_agg(int8range(first, last, '[]')), outcome)
    from jsonb_to_recordset(fates) f (endpoint_id bigint, entity_id bigint, outcome text, runs jsonb),
         jsonb_array_elements(runs) run,
         lateral (select (run -> 0)::bigint, (run -> 1)::bigint) bounds (first, last)
    group by endpoint_id, entity_id, outcome;
end $$;

-- Lets the oldest blocks go, and then the fates of the changes that were in them. Returns whether there is more.
create or replace function rowcast._trim_trace()
returns boolean
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    most constant integer := 2000;
    excess constant bigint := (select used - budget + (select sum(trace) from rowcast._usage) from rowcast._storage);
    -- Null if the trace is off.
    expiry constant timestamptz := now() - rowcast._setting('trace_retention') * interval '1 ms';
    through bigint;
    blocks bigint;
    fates bigint;
begin
    select max(last_number)
    into through
    from (
        select last_number, stored_at, sum(bytes) over (order by last_number) - bytes as freed_before
        from (
            select last_number, stored_at, rowcast._trace_bytes(t) as bytes
            from rowcast._trace t
            order by last_number
            limit most) oldest) candidates
    where freed_before < excess or (stored_at >= expiry) is not true;
    with gone as (
        delete from rowcast._trace t where last_number <= through returning rowcast._trace_bytes(t) as bytes
    ), counted as (
        insert into rowcast._usage (bytes, trace) select 0, -sum(bytes) from gone having count(*) > 0)
    select count(*) into blocks from gone;
    with gone as (
        delete from rowcast._fates
        where id = any (array(
            select id
            from (select id, span from rowcast._fates order by id limit most) oldest
            where (upper(span) > (select first_number from rowcast._trace order by last_number limit 1)) is not true))
        returning pg_column_size(numbers) + 100 as bytes
    ), counted as (
        insert into rowcast._usage (bytes, trace) select 0, -sum(bytes) from gone having count(*) > 0)
    select count(*) into fates from gone;
    return most in (blocks, fates);
end $$;
