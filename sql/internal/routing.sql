-- An entity's routing: all that the daemon needs to turn its changes into events. A switch puts it in the stream.

-- A version's fields, each with the column that fills it now, if one does.
create or replace function rowcast._pinned(entity rowcast._entities, version rowcast._versions, present jsonb)
returns jsonb
language sql stable
return jsonb_build_object(
    'version', (version).version,
    'fields', array(
        select jsonb_build_object(
            'name', field ->> 'name',
            'column', field ->> 'column',
            'type_oid', (
                select atttypid::bigint
                from pg_attribute, jsonb_array_elements(present) now
                where attrelid = (entity).relation
                  and attname = field ->> 'column'
                  and now -> 'name' = field -> 'column'
                  and now -> 'schema' = field -> 'schema'))
        from jsonb_array_elements((version).fields) field));

create or replace function rowcast._routing(entity rowcast._entities, routes rowcast._activations[])
returns jsonb
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
declare
    shape constant rowcast._entity_shapes := rowcast._shape(entity);
    current constant rowcast._versions := rowcast._following_version(shape);
begin
    return jsonb_build_object(
        'entity_id', entity.id,
        'table', entity.relation::oid::bigint,
        'name', entity.name,
        'category', rowcast._category(entity.name, entity.category),
        'source', (select source from rowcast._installation),
        'inheritors', array(
            select relation::oid::bigint from rowcast._inheritors where entity_id = entity.id order by 1),
        'key', coalesce(rowcast._key_columns(entity.relation), '{}'),
        'key_is_deferrable', exists (
            select from pg_index where indrelid = entity.relation and indisprimary and not indimmediate),
        'columns', array(
            select jsonb_build_object(
                'name', attname,
                'type_oid', atttypid::bigint,
                -- So that a change to a composite type is a switch too, after which the daemon describes it again.
                'parts', md5(rowcast._type_parts(atttypid)::text),
                'generated', attgenerated <> '',
                'excluded', attname = any (shape.hidden_columns))
                || jsonb_strip_nulls(jsonb_build_object('mask', shape.masks -> attname))
            from pg_attribute
            where attrelid = entity.relation and attnum > 0 and not attisdropped
            order by attnum),
        -- No column has an empty name, so the legal entity is then unknown.
        'legal_entity_column', case
            when rowcast._column_now(entity, entity.legal_entity_column) is distinct from entity.legal_entity_column
                then ''
            else entity.legal_entity_column
        end,
        'numbers_as_strings', entity.numbers_as_strings,
        'skip_unchanged', entity.skip_unchanged,
        'version', current.version,
        'next_version', greatest(
            current.version, (select max(version) from rowcast._versions where entity_id = entity.id)) + 1,
        'pinned', array(
            select rowcast._pinned(
                entity, case when v.version = current.version then current else v end, current.fields)
            from rowcast._versions v
            where entity_id = entity.id
              and event = ''
              and version in (select version from unnest(routes))
            order by version),
        'routes', array(
            select jsonb_strip_nulls(jsonb_build_object(
                'endpoint_id', endpoint_id,
                'event', event,
                'legal_entity', rowcast._legal_entity_test(entity, legal_entity),
                'subscriptions', (
                    select array_agg(s.id order by s.id)
                    from rowcast._subscriptions s
                    where (s.entity_id, s.event, s.endpoint_id) = (entity.id, route.event, route.endpoint_id)
                      and s.legal_entity is not distinct from route.legal_entity
                      and s.phase >= 100
                      and s.ended_at_version is null),
                'version', version,
                'conditions', nullif(conditions, '[]'),
                'conditions_before', nullif(conditions_before, '[]'),
                'watch', nullif(watch, '{}')))
            from unnest(routes) route
            order by endpoint_id, legal_entity, id))
        || coalesce((
            select '{"has_allow_list": true}'::jsonb
            from rowcast._entities
            where relation = any (rowcast._lineage(entity.relation)::regclass[]) and included_columns is not null
            limit 1), '{}')
        || coalesce((
            select '{"shows_lsn": true}'::jsonb
            from rowcast._endpoints
            where id in (select endpoint_id from unnest(routes)) and options ->> 'format' = 'debezium'
            limit 1), '{}')
        || coalesce((
            -- A document that is unchanged is sent only where an endpoint may lack it.
            select jsonb_build_object(
                'is_view', true, 'reading_id', reading_id, 'sources', sources, 'skip_unchanged', false)
            from rowcast._views
            where entity_id = entity.id), '{}');
end $$;

-- The entity's routing, if it differs from the last one put in the stream.
create or replace function rowcast._new_routing(entity rowcast._entities)
returns jsonb
language plpgsql stable as $$
declare
    last constant jsonb := (
        select routing
        from rowcast._switches
        where entity_id = entity.id
        order by version desc
        limit 1);
begin
    if not rowcast._is_active(entity.id) and coalesce(last -> 'routes', '[]') = '[]' then
        return null;
    end if;
    return nullif(
        rowcast._routing(entity, array(
            select a
            from rowcast._activations a
            where entity_id = entity.id
              and active
              -- The other reader's slot keeps only tables' changes.
              and (endpoint_id not in (select id from rowcast._awaiting_endpoints)
                   or entity.business or rowcast._is_view(entity.id)))),
        last);
end $$;

-- Why a routing sends events to the error log.
create or replace function rowcast._routing_problem(routing jsonb)
returns text
language sql immutable
return (
    select 'its legal entity column is gone'
    where routing ->> 'legal_entity_column' = ''
    union all
    select format('a filter needs the column %s, which is gone', name #>> '{}')
    from (
        select jsonb_path_query(routing, '$.routes[*].conditions[*].column')
        union
        select jsonb_path_query(routing, '$.routes[*].conditions_before[*].column')
        union
        select jsonb_path_query(routing, '$.routes[*].watch[*]')) used (name)
    where not routing -> 'columns' @> jsonb_build_array(jsonb_build_object('name', name))
    union all
    select format('nothing fills the field %s of v%s', field ->> 'name', pinned -> 'version')
    from jsonb_array_elements(routing -> 'pinned') pinned, jsonb_array_elements(pinned -> 'fields') field
    where field -> 'type_oid' = 'null'
    limit 1);

create or replace function rowcast._switch(target bigint)
returns void
language plpgsql as $$
declare
    entity rowcast._entities;
    routing jsonb;
    states rowcast._table_states[];
    is_view constant boolean := rowcast._is_view(target);
    redefined text;
begin
    perform rowcast._follow_view(target) where is_view;
    states := rowcast._note_columns(target);
    redefined := case when is_view then rowcast._switch_view(target) end;
    select *
    into entity
    from rowcast._entities
    where id = target;
    if rowcast._new_routing(entity) is not null then
        perform from rowcast._installation for no key update;
        select *
        into entity
        from rowcast._entities
        where id = target;
        routing := rowcast._new_routing(entity);
        with counter as (
            update rowcast._installation
            set routing_version = routing_version + 1
            returning routing_version
        )
        insert into rowcast._switches (version, routing, entity_id)
        select routing_version, routing, target
        from counter
        where routing is not null;
        update rowcast._table_states
        set problem = case when routing -> 'routes' <> '[]' and routing -> 'table' <> 'null'
                           then rowcast._routing_problem(routing) end
        where entity_id = target and routing is not null;
    end if;
    perform rowcast._keep_version(entity) where rowcast._is_active(target);
    if is_view then
        perform rowcast._conceal(target);
        perform rowcast._tell_view_alterations(entity, states[1], states[2], redefined);
    elsif not entity.business then
        perform rowcast._conceal(target), rowcast._tell_alterations(entity, states[1], states[2]);
    end if;
    -- A private column that was dropped and added again must be followed through a rename too.
    perform rowcast._number_columns(target, array[attname])
    from pg_attribute
    where attrelid = entity.relation
      and (attname = any (entity.excluded_columns)
           or entity.masked_columns ? attname and (attname = any (entity.included_columns)) is not true)
      and rowcast._column_now(entity, attname) is null;
end $$;

-- Repeats each entity's last switch under the new source, which is far quicker than working its routing out again.
create or replace function rowcast._switch_source()
returns void
language plpgsql as $$
begin
    with repeated as (
        insert into rowcast._switches (version, routing, entity_id)
        select i.routing_version + row_number() over (order by last.version),
               routing || jsonb_build_object('source', i.source),
               entity_id
        from rowcast._installation i, (
            select distinct on (entity_id) *
            from rowcast._switches
            order by entity_id, version desc) last
        where routing -> 'routes' <> '[]' and routing ->> 'source' <> i.source
        order by 1
        returning version
    )
    update rowcast._installation
    set routing_version = routing_version + (select count(*) from repeated);
end $$;
