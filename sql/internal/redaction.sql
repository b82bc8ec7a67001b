-- Excluding or masking a column also covers the events that were made before.
--
-- Invariant: the daemon applies _concealed to every event that it sends or stores, and a request has it rewrite those
-- that are stored already. Stored events move only from one of that request's stages to a later one.

create or replace function rowcast._request_redaction(target bigint)
returns void
language plpgsql as $$
begin
    insert into rowcast._requests (kind, entity_id, position) values ('redact', target, '{1,0,0}');
    -- No notification, with which the transaction of a migration could not be prepared.
    perform rowcast._signal('config', pg_current_xact_id()::text);
end $$;

-- Must follow each change to an entity's private columns or versions.
create or replace function rowcast._conceal(target bigint)
returns void
language plpgsql as $$
declare
    shape constant rowcast._entity_shapes := (select s from rowcast._entity_shapes s where id = target);
    before constant rowcast._concealed := (select c from rowcast._concealed c where entity_id = target);
    included name[];
    present rowcast._concealed;
begin
    if shape.hidden_columns = '{}' and shape.masks = '{}' and before.entity_id is null then
        return;
    end if;
    included := (select included_columns from rowcast._entities where id = target);
    select target,
           jsonb_object_agg(version, excluded) filter (where excluded is not null),
           jsonb_object_agg(version, masked) filter (where masked is not null)
    into present
    from (
        select v.version,
               jsonb_agg(name order by name) filter (where is_excluded) as excluded,
               jsonb_object_agg(name, mask) filter (where mask is not null) as masked
        from unnest(shape.versions) v
        cross join jsonb_array_elements(v.fields) field
        left join pg_attribute
            on (attrelid, attnum) = (shape.relation, (field ->> 'attnum')::smallint) and not attisdropped
        cross join lateral (select field ->> 'name', coalesce(attname, field ->> 'column')) names (name, source)
        -- Dropping a column that was private does not bring its values back.
        cross join lateral (
            select source = any (shape.hidden_columns)
                       or attname is null and (before.fields -> v.version::text ? name or source <> all (included)),
                   coalesce(shape.masks -> source, case when attname is null then
                       before.masks -> v.version::text -> name end)) privacy (is_excluded, mask)
        group by v.version) versions;
    if (present.fields, present.masks) is not distinct from (before.fields, before.masks) then
        return;
    end if;
    delete from rowcast._concealed where entity_id = target;
    insert into rowcast._concealed select (present).* where coalesce(present.fields, present.masks) is not null;
    if coalesce(before.fields, '{}') @> coalesce(present.fields, '{}')
        and coalesce(before.masks, '{}') @> coalesce(present.masks, '{}')
    then
        perform rowcast._signal('config', pg_current_xact_id()::text);
    else
        perform rowcast._request_redaction(target);
    end if;
end $$;

-- One pass serves all that were requested before it begins.
create or replace function rowcast._merge_redactions()
returns void
language plpgsql as $$
begin
    delete from rowcast._requests
    where id = any (array(
        select id
        from (
            select id, position, max(id) over (partition by entity_id) as latest
            from rowcast._requests
            where endpoint_id is null) redactions
        where id < latest and position = '{1,0,0}'));
end $$;

-- The next stored events of the oldest request, after its position: a stage and a key within that. The last row has
-- only the position to go on from.
create or replace function rowcast._read_unredacted()
returns table (head jsonb, payload bytea)
language plpgsql stable as $$
declare
    most_rows constant integer := 2000;
    most_bytes bigint := 2000000;
    request constant rowcast._requests := (
        select r from rowcast._requests r where endpoint_id is null and kind = 'redact' order by id limit 1);
    stage constant integer := request.position[1];
    reached bigint[];
    stored record;
begin
    for stored in
        (select array[id, 0] as key, entity_id, format, b.payload
         from rowcast._backlog b
         where stage = 1 and id > request.position[2]
         order by id
         limit most_rows)
        union all
        (select array[id, 0], case when kind in ('move', 'merge') then entity_id end, format, r.payload
         from rowcast._requests r
         where stage = 2 and id > request.position[2]
         order by id
         limit most_rows)
        union all
        (select array[id, 0], entity_id, null, r.payload
         from rowcast._errors r
         where stage = 3 and id > request.position[2]
         order by id
         limit most_rows)
        union all
        (select array[control_number, endpoint_id], entity_id, null, h.payload
         from rowcast._history h
         where stage = 4 and (control_number, endpoint_id) > (request.position[2], request.position[3])
         order by control_number, endpoint_id
         limit most_rows)
    loop
        reached := stage::bigint || stored.key;
        continue when stored.entity_id is distinct from request.entity_id;
        head := jsonb_build_object(
            'position', reached,
            'format', stored.format,
            'legal_entity_column', (select legal_entity_column from rowcast._entities where id = request.entity_id));
        payload := stored.payload;
        return next;
        most_bytes := most_bytes - octet_length(payload);
        exit when most_bytes <= 0;
    end loop;
    return query
    select jsonb_build_object(
               'request_id', request.id,
               'entity_id', request.entity_id,
               'position', coalesce(reached, array[stage + 1, 0, 0])),
           null::bytea
    where request.id is not null;
end $$;

-- Waits for a row that is being moved, since that may land behind the position.
create or replace function rowcast._save_redacted(given jsonb, payloads bytea[])
returns void
language plpgsql set lock_timeout = '150ms' as $$
declare
    reached constant bigint[] := array(select jsonb_array_elements(given -> 'position')::bigint);
    stored record;
    old_bytes integer;
    -- An endpoint's answer may quote the event.
    hides_causes constant boolean := exists (
        select
        from rowcast._requests r
        where id = (given -> 'request_id')::bigint
          and (exists (select from rowcast._erasures where entity_id = r.entity_id)
               or exists (select from rowcast._concealed where entity_id = r.entity_id and masks is not null)));
begin
    for stored in
        select *
        from rows from (
            jsonb_to_recordset(given -> 'rewritten') as (position bigint[], format smallint, key text),
            unnest(payloads)) rewritten (place, format, key, payload)
    loop
        if stored.place[1] = 4 then
            insert into rowcast._usage (bytes, history)
            select 0, octet_length(stored.payload) - octet_length(payload)
            from rowcast._history
            where (control_number, endpoint_id) = (stored.place[2], stored.place[3]);
            update rowcast._history
            set payload = stored.payload, key = left(stored.key, 500)
            where (control_number, endpoint_id) = (stored.place[2], stored.place[3]);
            continue;
        end if;
        execute format(
            'update rowcast.%1$I t set payload = $2 %2$s from rowcast.%1$I old where t.id = $1 and old.id = $1 '
            'returning pg_column_size(old.payload)',
            ('{_backlog,_requests,_errors}'::text[])[stored.place[1]],
            case when stored.format is not null then ', format = $3'
                 when hides_causes then
                     ', cause = case when t.attempts = 0 then t.cause '
                     'else ''it was refused; the answer is gone, as it may quote private values'' end' end)
        into old_bytes
        using stored.place[2], stored.payload, stored.format;
        continue when old_bytes is null;
        execute format(
            'insert into rowcast._usage (bytes, tenant) '
            'select pg_column_size(payload) - $2, tenant from rowcast.%I where id = $1',
            ('{_backlog,_requests,_errors}'::text[])[stored.place[1]])
        using stored.place[2], old_bytes;
    end loop;
    update rowcast._requests set position = reached where id = (given -> 'request_id')::bigint;
    delete from rowcast._requests where id = (given -> 'request_id')::bigint and reached[1] > 4;
end $$;
