-- Hands the daemon the events that are sent beside their lane, with the activations that decide what becomes of them.

-- The events that no longer wait for their key; else the entries of the error log that are due; else the next requests.
create or replace function rowcast._read_resends(given jsonb)
returns table (head jsonb, payload bytea)
language plpgsql as $$
declare
    endpoint constant rowcast._endpoints := (
        select p from rowcast._endpoints p where id = (given -> 'endpoint_id')::bigint);
    entity constant rowcast._entities := (select e from rowcast._entities e where id = (given -> 'entity_id')::bigint);
    common constant jsonb := jsonb_build_object('legal_entity_column', entity.legal_entity_column);
    most_bytes bigint := (given -> 'most_bytes')::bigint;
    released constant bigint[] := array(select rowcast._released(endpoint.id, entity.id));
    coalesces_for constant numeric := rowcast._setting('coalesce', endpoint.id);
    most_merged numeric := (given -> 'most_merged')::numeric;
    request rowcast._requests;
    source jsonb;
begin
    for head, payload in
        select common || jsonb_build_object(
                   'error_id', r.id,
                   'reselect', (r.selected_for in (0, endpoint.id)) is not true,
                   'former_legal_entity', r.former_legal_entity),
               r.payload
        from rowcast._errors r
        where released = '{}' and r.id = any (array(select rowcast._due_errors(endpoint.name, entity.id)))
        order by r.control_number
        for share skip locked
    loop
        return next;
        most_bytes := most_bytes - octet_length(payload);
        exit when most_bytes <= 0;
    end loop;
    if found then
        return;
    end if;

    for request in
        select r.*
        from unnest(coalesce(nullif(released, '{}'), array(
            select id
            from rowcast._requests
            where (endpoint_id, entity_id) = (endpoint.id, entity.id) and behind is null
            order by id
            limit least(most_merged + 16, 4096)))) with ordinality chosen (id, place)
        cross join lateral (select * from rowcast._requests where id = chosen.id offset 0) r
        order by place
    loop
        if request.kind = 'merge' then
            exit when most_merged <= 0
                or request.position[1] >= (given -> 'due_through')::bigint
                   and not rowcast._has_waited(request.stored_at, coalesces_for);
            -- An event of the whole table follows the retries of every key.
            exit when request.keys = '{0}' and exists (
                select from rowcast._retried_keys k where (k.endpoint_id, k.entity_id) = (endpoint.id, entity.id));
            most_merged := most_merged - 1;
        end if;
        -- One that is being discarded or moved is not sent, and none overtakes it.
        perform from rowcast._requests where id = request.id for share skip locked;
        exit when not found;
        source := common || jsonb_build_object(
            'request_id', request.id, 'reselect', request.reselect, 'after', request.position[1],
            'left', request.events, 'is_merged', request.kind = 'merge', 'is_put_aside', request.behind is not null);
        if request.kind <> 'replay' then
            head := source || jsonb_build_object('format', request.format);
            payload := request.payload;
            return next;
            most_bytes := most_bytes - octet_length(payload);
        else
            for head, payload in
                select source || jsonb_build_object('former_legal_entity', h.former_legal_entity), h.payload
                from rowcast._replayed_events h
                where h.request_id = request.id
                order by h.control_number
            loop
                return next;
                most_bytes := most_bytes - octet_length(payload);
                exit when most_bytes <= 0;
            end loop;
            -- Its events have gone from history.
            delete from rowcast._requests where id = request.id and not found;
        end if;
        exit when most_bytes <= 0;
    end loop;
end $$;

create or replace function rowcast._save_requests(saved jsonb)
returns void
language plpgsql as $$
begin
    with progress as (
        select r.id, s.through, s.left
        from (
            select id, max(through) as through, min("left") as left
            from jsonb_to_recordset(saved) s (id bigint, through bigint, "left" integer)
            group by id) s
        cross join lateral (select id from rowcast._requests where id = s.id for update skip locked) r
    ), finished as (
        delete from rowcast._requests r
        using progress p
        where r.id = p.id and p.through >= r.last_number)
    update rowcast._requests r
    set position = array[p.through], events = p.left
    from progress p
    where r.id = p.id and p.through < r.last_number;
end $$;

-- The routes of a lane as they are now: its active activations, or else its inactive ones. A lane that has none takes
-- every event, but of an endpoint for single legal entities only those.
create or replace function rowcast._present_routes(entity rowcast._entities, destination bigint)
returns rowcast._activations[]
language plpgsql stable as $$
declare
    own constant rowcast._activations[] := array(
        select a from rowcast._activations a where (entity_id, endpoint_id) = (entity.id, destination));
    legal_entities constant text[] := array(
        select distinct legal_entity
        from rowcast._activations
        where endpoint_id = destination and legal_entity is not null);
begin
    if own <> '{}' then
        return array(select a from unnest(own) a where active = (select bool_or(active) from unnest(own)));
    end if;
    return array(
        select jsonb_populate_record(null::rowcast._activations, jsonb_build_object(
            'endpoint_id', destination, 'event', word, 'legal_entity', legal_entity))
        from unnest(rowcast._events(entity.id, null)) word
        left join unnest(legal_entities) legal_entity on entity.legal_entity_column is not null or exists (
            select from rowcast._business_events where (entity_id, event) = (entity.id, word) and company_specific));
end $$;

-- A lane's present routing, and for each version of its table the column that each field's value now belongs to.
-- A field has no type if it is of another kind than that column.
create or replace function rowcast._selection(lane jsonb)
returns jsonb
language plpgsql stable as $$
declare
    entity constant rowcast._entities := (select e from rowcast._entities e where id = (lane -> 'entity_id')::bigint);
    masks constant jsonb := (rowcast._shape(entity)).masks;
begin
    return jsonb_build_object(
        'routing', rowcast._routing(entity, rowcast._present_routes(entity, (lane -> 'endpoint_id')::bigint)),
        'layouts', (
            select coalesce(jsonb_object_agg(v.version, array(
                select jsonb_build_object(
                    'name', field ->> 'name',
                    'column', case when exists (select from pg_class where oid = entity.relation) then a.attname
                                   else field ->> 'column' end,
                    'type_oid', case
                        when field -> 'schema' = rowcast._type_schema(
                            rowcast._shown_type(masks, attname, atttypid), entity.numbers_as_strings)
                        then atttypid::bigint end)
                from jsonb_array_elements(v.fields) field
                left join pg_attribute a
                    on (attrelid, attnum) = (entity.relation, (field ->> 'attnum')::smallint)
                    and not attisdropped)), '{}')
            from rowcast._versions v
            where v.entity_id = entity.id and v.event = ''));
end $$;
