-- "What became of order 42?" The trace has each change, and what was decided for each endpoint at its place in the
-- stream. What happened to its events afterwards follows from where they are now, or else from _fates.

create or replace function rowcast._trace_hash(text text)
returns bytea
language sql stable strict
return substr(sha256(convert_to(text, 'UTF8')), 1, 5);

create or replace function rowcast._big_endian(bytes bytea)
returns bigint
language sql immutable
return ('x' || lpad(encode(bytes, 'hex'), 16, '0'))::bit(64)::bigint;

-- A block's changes that have all of what is given. src/store/trace.rs has the format.
create or replace function rowcast._traced_in(last bigint, key bytea, correlation bytea, number bigint)
returns table (control_number bigint, committed_at bigint, form jsonb)
language plpgsql stable as $$
declare
    block record;
begin
    -- Joining each to nothing unpacks it once, and not again for each change.
    select first_number, keys || '' as keys, correlations || '' as correlations, details || '' as details,
           forms || '[]' as forms, octet_length(keys) / 5 as size
    into block
    from rowcast._trace
    where last_number = last;
    return query
    select distinct
        found.number,
        found.number - rowcast._big_endian(substr(block.details, 4 * block.size + 8 * place + 1, 8)),
        block.forms -> rowcast._big_endian(substr(block.details, 12 * block.size + 2 * place + 1, 2))::integer
    from generate_series(0, block.size - 1) place, lateral (
        select block.first_number + rowcast._big_endian(substr(block.details, 4 * place + 1, 4))) found (number)
    where (key is null or substr(block.keys, 5 * place + 1, 5) = key)
      and (correlation is null or substr(block.correlations, 5 * place + 1, 5) = correlation)
      and (_traced_in.number is null
           or substr(block.details, 4 * place + 1, 4) = substr(int8send(_traced_in.number - block.first_number), 5))
    order by 1 desc;
end $$;

-- The newest first.
create or replace function rowcast._traced(target bigint, key bytea, correlation bytea, number bigint, most integer)
returns table (control_number bigint, committed_at bigint, form jsonb)
language plpgsql stable set enable_sort = off as $$
declare
    blocks no scroll cursor for
        select last_number
        from rowcast._trace
        where (number is null or number between first_number and last_number)
          and (key is null or position(key in keys) > 0)
          and (correlation is null or position(correlation in correlations) > 0)
          and (target is null or coalesce(key, correlation) is not null
               or forms @> jsonb_build_array(jsonb_build_object('entity_id', target)))
        order by last_number desc;
begin
    for block in blocks loop
        for control_number, committed_at, form in
            select * from rowcast._traced_in(block.last_number, key, correlation, number)
        loop
            continue when (form -> 'entity_id')::bigint <> target;
            if most <= 0 then
                return;
            end if;
            return next;
            most := most - 1;
        end loop;
    end loop;
end $$;

-- One statement, so that an event is not missed as it moves.
create or replace function rowcast._outcomes(changes jsonb)
returns jsonb
language plpgsql stable as $$
begin
    return (
        with decided as materialized (
            select c.control_number as number, c.committed_at, c.form ->> 'word' as word, e.name as entity,
                   e.id as entity_id, p.id as endpoint_id, p.name as endpoint, decision ->> 1 as decision
            from jsonb_to_recordset(changes) c (control_number bigint, committed_at bigint, form jsonb)
            cross join jsonb_array_elements(c.form -> 'decisions') decision
            join rowcast._entities e on e.id = (c.form -> 'entity_id')::bigint
            join rowcast._endpoints p on p.id = (decision -> 0)::bigint
        ), requested as materialized (
            select endpoint_id, last_number as number
            from rowcast._requests
            where (kind = 'merge' or behind is not null) and last_number in (select number from decided)
        ), fates as materialized (
            select distinct on (endpoint_id, number) endpoint_id, number, outcome, detail
            from rowcast._fates f
            join decided d using (endpoint_id, entity_id)
            where case when f.span @> d.number then f.numbers @> d.number end
            order by endpoint_id, number, f.id desc)
        select coalesce(jsonb_agg(jsonb_build_object(
                   'control_number', number, 'time', rowcast._time(committed_at), 'event', entity || '.' || word,
                   'endpoint', endpoint, 'outcome', o.outcome, 'detail', o.detail) order by number, endpoint), '[]')
        from decided d, lateral (
            select replace(decision, '_', ' '), null where decision <> 'sent'
            union all
            select 'logged', format('entry %s is %s', r.id, r.state)
            from rowcast._error_states r
            where r.control_number = d.number and coalesce(r.resent_from, r.endpoint) = d.endpoint
            union all
            select 'waits', null
            where (endpoint_id, number) in (select * from requested)
               or (select first_number <= d.number and delivered_through < d.number
                   from rowcast._batches b
                   where (b.endpoint_id, b.entity_id) = (d.endpoint_id, d.entity_id) and last_number >= d.number
                   order by last_number
                   limit 1)
            union all
            select outcome, detail from fates f where (f.endpoint_id, f.number) = (d.endpoint_id, d.number)
            union all
            select case when number <= greatest(c.control_number, l.delivered_through) then 'confirmed'
                        else 'waits' end,
                   null
            from rowcast._checkpoint c
            left join rowcast._lanes l on (l.endpoint_id, l.entity_id) = (d.endpoint_id, d.entity_id)
            limit 1) o (outcome, detail));
end $$;

create or replace function rowcast._traced_key(entity rowcast._entities, key jsonb)
returns bytea
language sql stable
return rowcast._trace_hash(
    array_to_string((entity).id::text || rowcast._key_texts(entity, key, is_hashed => true), E'\x1f'));

-- The changes with this key, of each traced entity that the caller may read and that could have it.
create or replace function rowcast._traced_anywhere(caller regrole, key jsonb, most integer)
returns table (control_number bigint, committed_at bigint, form jsonb)
language plpgsql as $$
declare
    entities constant rowcast._entities[] := array(
        select e
        from rowcast._entities e
        where id in (select jsonb_path_query(forms, '$[*].entity_id')::bigint from rowcast._trace));
    entity rowcast._entities;
    key_hash bytea;
begin
    if cardinality(entities) > 200 then
        perform rowcast._refuse('over 200 entities have changed, and may have that key', 'Name the entity too.');
    end if;
    foreach entity in array entities loop
        begin
            key_hash := case when rowcast._may_read_as(caller, entity) then rowcast._traced_key(entity, key) end;
        exception when data_exception or object_not_in_prerequisite_state then
            key_hash := null;
        end;
        return query select * from rowcast._traced(entity.id, key_hash, null, null, most) where key_hash is not null;
    end loop;
end $$;

create or replace function rowcast._find_trace(
    caller regrole, entity text, key jsonb, control_number bigint, correlation_id text, most integer)
returns jsonb
language plpgsql as $$
declare
    subject constant rowcast._entities := rowcast._entity(
        case when entity is not null then rowcast._entity_id(entity) end);
    key_hash bytea;
begin
    if num_nonnulls(entity, key, control_number, correlation_id) = 0
        or entity is null and key is not null and num_nonnulls(control_number, correlation_id) > 0
    then
        perform rowcast._refuse(
            'there is nothing to trace', 'Give an entity and a key, a control number, or a correlation id.');
    elsif (most between 1 and 100000) is not true then
        perform rowcast._refuse(format('a trace cannot show %s changes', most), 'Ask for 1 to 100000.');
    elsif rowcast._setting('trace_retention') is null then
        perform rowcast._refuse(
            'the trace is off', 'Set trace_retention, for the changes from then on.',
            'object_not_in_prerequisite_state');
    elsif key is not null and entity is null then
        return rowcast._outcomes((
            select jsonb_agg(change)
            from (select * from rowcast._traced_anywhere(caller, key, most) order by 1 desc limit most) change));
    elsif key is not null then
        -- The answer tells whether there is such a row.
        perform rowcast._require_read(caller, subject.id);
        key_hash := rowcast._traced_key(subject, key);
    end if;
    return rowcast._outcomes((
        select jsonb_agg(change)
        from rowcast._traced(subject.id, key_hash, rowcast._trace_hash(correlation_id), control_number, most) change));
end $$;
