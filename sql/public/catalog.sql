-- Every event that could be activated, live from the system catalogs, and the documents that describe them.

create or replace view rowcast._cataloged_tables as
select e.id as entity_id,
       named.entity,
       rowcast._category(named.entity, e.category) as category,
       pg_get_userbyid(c.relowner) as owner,
       e.legal_entity_column is not null as company_specific,
       case when named.entity <> rowcast._default_name(n.nspname, c.relname) then c.oid::regclass::text end
           as other_table,
       details.*
from pg_class c
join pg_namespace n on n.oid = c.relnamespace and n.nspname not in ('rowcast', 'information_schema')
left join rowcast._entities e on e.relation = c.oid
cross join lateral (select coalesce(e.name, rowcast._default_name(n.nspname, c.relname))) named (entity)
-- Once for each table that is asked for, and not for each of its events.
cross join lateral (
    select
        (select description
         from pg_description
         where (objoid, classoid, objsubid) = (c.oid, c.tableoid, 0)) as description,
        (select coalesce(array_agg('v' || version order by version), '{v1}')
         from rowcast._versions
         where entity_id = e.id) as versions,
        (select coalesce(json_agg(field), '[]')
         from (
             select attname as name,
                    case when e.masked_columns ? attname then 'text'
                         else format_type(atttypid, atttypmod) end as type,
                    d.description as label
             from pg_attribute
             left join pg_description d on (objoid, classoid, objsubid) = (c.oid, c.tableoid, attnum)
             where attrelid = c.oid
               and attnum > 0
               and not attisdropped
               and attname <> all (coalesce(e.excluded_columns, '{}'))
               and (attname = any (e.included_columns)) is not false
             order by attnum
         ) field) as fields
    offset 0
) details
where (c.relkind in ('r', 'p') or c.relkind = 'v' and e.id is not null)
  and c.relpersistence = 'p'
  and c.oid >= 16384
  and (not c.relispartition or e.id is not null);

create or replace view rowcast.catalog with (security_barrier) as
select event, entity, category, kind, description, owner, company_specific, versions, fields,
       exists (
           select from rowcast._activations a where (a.entity_id, a.event) = (events.entity_id, word) and a.active
       ) as active,
       assigned_legal_entities
from (
    select t.entity || '.' || word as event,
           t.entity, t.category, 'data' as kind, t.description, t.owner, t.company_specific, t.versions,
           case when word not in ('truncated', 'altered') then t.fields else '[]' end as fields,
           t.entity_id, word
    from rowcast._cataloged_tables t, unnest(rowcast._table_events()) word
    union all
    select e.name || '.' || b.event, e.name, split_part(e.name, '.', 1), 'business', b.description,
           pg_get_userbyid(coalesce(b.owner, rowcast._installer())),
           b.company_specific,
           array(
               select 'v' || version
               from rowcast._versions v
               where (v.entity_id, v.event) = (e.id, b.event)
               order by version),
           (select to_json(array(
                select json_build_object('name', field -> 'name', 'type', field -> 'type', 'label', field -> 'label')
                from jsonb_array_elements(v.fields) field))
            from rowcast._versions v
            where (v.entity_id, v.event) = (e.id, b.event)
            order by version desc
            limit 1),
           e.id, b.event
    from rowcast._business_events b
    join rowcast._entities e on e.id = b.entity_id
) events
left join (
    select entity_id, event as word, true as assigned,
           case when every(legal_entity is not null) then array_agg(distinct legal_entity) end
               as assigned_legal_entities
    from rowcast._assignments
    where pg_has_role(role, 'usage')
    group by 1, 2
) mine using (entity_id, word)
where (select privileges from rowcast._reader) && '{view_catalog,activate,manage_security}' or assigned;

-- Each entity that the reader may see, with the versions of those of its events.
create or replace view rowcast._visible_shapes with (security_barrier) as
select e.name,
       (s.id, s.business, s.relation, s.numbers_as_strings, s.hidden_columns, array(
           select v from unnest(s.versions) v where sees_all or v.event = '' or v.event = any (assigned)
       ), s.masks)::rowcast._entity_shapes as shape
from rowcast._entities e
join rowcast._entity_shapes s using (id)
cross join lateral (
    select (select privileges from rowcast._reader) && '{view_catalog,activate,manage_security}',
           array(select event from rowcast._assignments where entity_id = e.id and pg_has_role(role, 'usage'))
) reader (sees_all, assigned)
where sees_all or assigned <> '{}';

create or replace function rowcast.event_schema(event text, version text default null)
returns jsonb
language plpgsql stable set search_path = pg_catalog, pg_temp as $$
#variable_conflict use_variable
declare
    subject constant text := substring(event from '^(.+)\.');
    description text;
    shape rowcast._entity_shapes := (select s.shape from rowcast._visible_shapes s where s.name = subject);
begin
    select c.description
    into description
    from rowcast.catalog c
    where c.entity = subject and c.event in (event, regexp_replace(event, '\.read$', '.created'));
    if not found then
        perform rowcast._refuse(
            format('there is no event %L that you may see', event), 'rowcast.catalog lists them.', 'undefined_object');
    elsif shape.id is null then
        -- A table need not be an entity yet.
        select null::bigint, false, c.oid::regclass, false, '{}'::name[], '{}'::rowcast._versions[], '{}'::jsonb
        into shape
        from pg_class c
        join pg_namespace n on n.oid = c.relnamespace
        where rowcast._default_name(n.nspname, c.relname) = subject;
    end if;
    return '{"$schema": "http://json-schema.org/draft-07/schema#"}'
        || rowcast._schema(
            event, description, rowcast._pick_version(shape, event, rowcast._version_number(version)), shape.relation);
end $$;

-- The RabbitMQ endpoints in the native format, as far as their consumers need to know them.
create or replace view rowcast._visible_channels with (security_barrier) as
select name as endpoint,
       split_part((rowcast._url_parts(url))[4], ',', 1) as host,
       (rowcast._url_parts(url))[1] as protocol,
       coalesce(options ->> 'exchange', 'rowcast.' || name) as exchange,
       coalesce(options ->> 'routing_key', '{event}.{legal_entity}') as routing_key
from rowcast._endpoints
where not removed
  and url ~ '^amqps?:'
  and not options ?| '{format,body,prefix,bundle_by}'
  and ((select privileges from rowcast._reader) && '{monitor,view_catalog,activate,manage_endpoints}'
       or pg_has_role(owner, 'usage'));

create or replace view rowcast._visible_source as
select source, routing_version from rowcast._installation;

-- An AsyncAPI 3 document of what is active: a server and a channel for each endpoint, and a message for each event and
-- version. A table's events share their data's schema, and all events of a kind their envelope's.
create or replace function rowcast.asyncapi()
returns jsonb
language sql stable set search_path = pg_catalog, pg_temp set jit = off set work_mem = '32MB' as $$
    with active as (
        select a.endpoint, c.entity, c.event, c.description,
               coalesce(rowcast._version_number(wanted), 0) as pin,
               case c.kind when 'data' then 'row.' || c.entity else 'business.' || c.event end as subject
        from rowcast.activations a
        join rowcast.catalog c on c.event = a.event,
        lateral unnest(
            case when a.version is null and c.kind = 'business' then c.versions else array[a.version] end) wanted
        where a.active and a.endpoint in (select endpoint from rowcast._visible_channels)
    ), picked as materialized (
        select subject, pin, rowcast._pick_version(s.shape, event, nullif(pin, 0)) as version,
               exists (select from pg_class where oid = (s.shape).relation and relkind = 'v') as is_view
        from (select entity, subject, pin, min(event) as event from active group by 1, 2, 3) wanted
        join rowcast._visible_shapes s on s.name = entity
    ), sent as materialized (
        select endpoint, event, description, (version).version, kind, is_view,
               rowcast._component_name(event, (version).version)::text collate "C" as id,
               rowcast._component_name(subject, (version).version) as data_id,
               concat('rowcast.', kind, case when is_view then '.document' end) as envelope_id
        from active
        join picked using (subject, pin)
        cross join lateral (select rowcast._event_kind(event, version)) k (kind)
    ), schemas (id, schema) as (
        select rowcast._component_name(subject, (version).version), rowcast._data_schema(version) from picked
        union all
        select envelope_id, rowcast._envelope_schema(kind, is_view) from sent group by envelope_id, kind, is_view
    ), endpoints as (
        select endpoint, host, protocol, exchange, routing_key,
               jsonb_object_agg(id, jsonb_build_object('$ref', '#/components/messages/' || id)) as messages
        from sent
        join rowcast._visible_channels using (endpoint)
        group by 1, 2, 3, 4, 5
    )
    select jsonb_build_object(
        'asyncapi', '3.0.0',
        'info', (
            select jsonb_build_object('title', source, 'version', routing_version::text) from rowcast._visible_source),
        'defaultContentType', 'application/json',
        'servers', coalesce(jsonb_object_agg(endpoint, jsonb_build_object(
            'host', host,
            'protocol', protocol,
            'protocolVersion', '0.9.1')), '{}'),
        'channels', coalesce(jsonb_object_agg(endpoint, jsonb_build_object(
            'servers', jsonb_build_array(jsonb_build_object('$ref', '#/servers/' || endpoint)),
            'messages', messages,
            'description', 'Routing key: ' || routing_key,
            'bindings', jsonb_build_object('amqp', jsonb_build_object(
                'is', 'routingKey',
                'exchange', jsonb_build_object(
                    'name', exchange))))), '{}'),
        'operations', coalesce(jsonb_object_agg(endpoint, jsonb_build_object(
            'action', 'send',
            'channel', jsonb_build_object('$ref', '#/channels/' || endpoint))), '{}'),
        'components', jsonb_build_object(
            'schemas', (select coalesce(jsonb_object_agg(id, schema), '{}') from schemas),
            'messages', (
                select coalesce(jsonb_object_agg(id, jsonb_build_object(
                    'name', event,
                    'payload', jsonb_strip_nulls(jsonb_build_object(
                        'title', event,
                        'description', description,
                        'type', 'object',
                        'allOf', array[jsonb_build_object('$ref', '#/components/schemas/' || envelope_id)],
                        'properties', rowcast._own_properties(
                            event, version, kind, jsonb_build_object('$ref', '#/components/schemas/' || data_id))
                    )))), '{}')
                from (select distinct on (id) * from sent) messages)))
    from endpoints
$$;
