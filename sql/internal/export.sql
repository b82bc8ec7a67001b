-- The whole configuration as one document.

-- Subscribers' own endpoints are theirs to manage.
create or replace view rowcast._configured_endpoints as
select * from rowcast._endpoints where not removed and not restricted and url <> 'sql:';

create or replace view rowcast._stored_settings as
select endpoint_id,
       jsonb_object_agg(
           name, case when value ~ '^(0|[1-9]\d{0,17})$' then value::jsonb else to_jsonb(value) end) as settings
from rowcast._settings
group by endpoint_id;

-- The versions that another database could not work out from the table as it is: those that followed it, once there
-- has been more than the first, and declared ones whose columns have changed.
create or replace view rowcast._version_history as
select v.entity_id, json_object_agg('v' || v.version, (
    select json_object_agg(f ->> 'name', json_build_object(
        'column', nullif(f -> 'column', f -> 'name'),
        'type', f -> 'type',
        'schema', f ->> 'schema',
        'required', nullif(f -> 'nullable' = 'false', false),
        'description', f -> 'label'))
    from jsonb_array_elements(v.fields) f) order by v.version) as versions
from rowcast._versions v
where v.event = '' and case
    when v.declared then (
        select not rowcast._table_fields(s) @> to_jsonb(array(
            select jsonb_build_object('column', f -> 'column', 'schema', f -> 'schema')
            from jsonb_array_elements(v.fields) f))
        from rowcast._entity_shapes s
        where s.id = v.entity_id)
    when exists (select from rowcast._versions where entity_id = v.entity_id and not declared and version > 1) then true
    -- The versions of a table that sends nothing are stored only when it next does.
    when not exists (select from rowcast._activations where entity_id = v.entity_id and active) then (
        select (rowcast._following_version(s)).version > 1 from rowcast._entity_shapes s where s.id = v.entity_id)
    end
group by v.entity_id;

-- Its limits' windows are written for the IntervalStyle postgres_verbose.
create or replace view rowcast._configuration (document) as
with endpoints as (
    select name, listens, (
        select json_object_agg(key, value)
        from (
            select 'url' as key, to_jsonb(url) as value
            union all
            select * from jsonb_each(options || coalesce(settings, '{}'))
        ) pairs
    ) as section
    from rowcast._configured_endpoints
    left join rowcast._stored_settings on endpoint_id = id
), entities as (
    select
        e.name,
        e.name <> rowcast._default_name(n.nspname, c.relname) as is_renamed,
        json_strip_nulls(json_build_object(
            'table', e.relation::text,
            'root', v.root::text,
            'key', v.key,
            'joins', nullif(v.joins, '{}'),
            'category', category,
            'legal_entity_column', rowcast._column_now(e, legal_entity_column),
            'excluded_columns', (
                select array_agg(present order by place)
                from unnest(excluded_columns) with ordinality given (name, place),
                     rowcast._column_now(e, given.name) present
                where present is not null
            ),
            'included_columns', (
                select array_agg(present order by place)
                from unnest(included_columns) with ordinality given (name, place),
                     rowcast._column_now(e, given.name) present
                where present is not null
            ),
            'masked_columns', (
                select json_object_agg(present, mask order by present)
                from jsonb_each_text(masked_columns) given (name, mask),
                     rowcast._column_now(e, given.name::name) present
                where present is not null
            ),
            'old_row', nullif(old_row, case c.relkind when 'v' then 'key' else 'full' end),
            'numbers_as_strings', nullif(numbers_as_strings, false),
            'skip_unchanged', nullif(skip_unchanged, false),
            'versions', (
                select json_object_agg(
                    'v' || version,
                    (select json_object_agg(f ->> 'name', f -> 'column') from jsonb_array_elements(fields) f)
                    order by version)
                from rowcast._versions
                where entity_id = e.id and declared
            ),
            'version_history', history.versions
        )) as section
    from rowcast._entities e
    join pg_class c on c.oid = e.relation
    join pg_namespace n on n.oid = c.relnamespace
    left join rowcast._views v on v.entity_id = e.id
    left join rowcast._version_history history on history.entity_id = e.id
), events as (
    select
        e.name || '.' || b.event as name,
        json_build_object(
            'description', description,
            'company_specific', nullif(company_specific, false),
            'versions', (
                select json_object_agg('v' || version, (
                    select coalesce(json_object_agg(f ->> 'name', case
                        when f -> 'nullable' = 'false' and f -> 'label' = 'null' then to_json(f -> 'type')
                        else json_build_object(
                            'type', f -> 'type',
                            'required', nullif(f -> 'nullable' = 'false', true),
                            'description', f -> 'label')
                    end), '{}')
                    from jsonb_array_elements(fields) f
                ) order by version)
                from rowcast._versions v
                where (v.entity_id, v.event) = (e.id, b.event)
            )
        ) as section
    from rowcast._business_events b
    join rowcast._entities e on e.id = b.entity_id
    where e.name <> 'rowcast.audit'
), activations as (
    select
        e.name as entity,
        p.name as endpoint,
        array_agg(event order by array_position(rowcast._table_events(), event), event) as events,
        legal_entity,
        matching::text,
        matching_before::text,
        nullif(watch, '{}') as watch,
        'v' || version as version,
        nullif(active, true) as active,
        nullif(bool_or(not e.business and c.oid is null), false) as if_exists,
        null::text[] as excluding
    from rowcast._activations a
    join rowcast._entities e on e.id = a.entity_id
    join rowcast._configured_endpoints p on p.id = a.endpoint_id
    left join pg_class c on c.oid = e.relation
    where (a.entity_id, a.endpoint_id) not in (select entity_id, endpoint_id from rowcast._pattern_lanes)
    group by 1, 2, 4, 5, 6, 7, 8, 9
    union all
    select p.pattern, e.name, p.events, p.legal_entity, p.matching::text, p.matching_before::text, p.watch::name[],
           null, nullif(p.active, true), null, nullif(p.excluding, '{}')
    from rowcast._patterns p
    join rowcast._configured_endpoints e on e.id = p.endpoint_id
    order by 1, 2, 4 nulls first, 3
), limits as (
    select events, substr(per::text, 3) as per, entity, endpoint, mode,
        nullif(
            (endpoint not in (select name from rowcast._configured_endpoints)) is true and endpoint is not null
            or exists (
                select
                from rowcast._entities e
                where e.name = entity and not business and not exists (select from pg_class where oid = relation)),
            false) as if_exists
    from rowcast._given_limits l
    order by entity nulls first, endpoint nulls first, l.per
), subscriptions as (
    select event, handler, legal_entity, phase, on_error, subscriber, true as if_exists
    from rowcast._subscription_sections
    order by event, handler, legal_entity, subscriber
)
select json_strip_nulls(json_build_object(
    'settings', (select settings from rowcast._stored_settings where endpoint_id is null),
    'endpoints', (select json_object_agg(name, section order by name) from endpoints where not listens),
    'listeners', (select json_object_agg(name, section order by name) from endpoints where listens),
    'entities', (
        select json_object_agg(name, section order by name)
        from entities
        where is_renamed or section::jsonb - 'table' <> '{}'
    ),
    'events', (select json_object_agg(name, section order by name) from events),
    'activations', (select json_agg(activations) from activations),
    'limits', (select json_agg(limits) from limits),
    'roles', (
        select json_object_agg(name, section order by name)
        from rowcast._role_sections
        where (select privileges from rowcast._reader) && '{view_security,manage_security}'
    ),
    'subscriptions', (select json_agg(subscriptions) from subscriptions)));

create or replace function rowcast._export()
returns jsonb
language plpgsql stable set IntervalStyle = postgres_verbose as $$
begin
    return (select document::jsonb from rowcast._configuration);
end $$;
