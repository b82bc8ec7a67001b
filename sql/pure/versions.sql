-- A table's fields and versions, and their JSON Schemas.

create or replace function rowcast._base_type(type oid)
returns oid
language plpgsql stable set search_path = pg_catalog, pg_temp as $$
begin
    return (
        select case typtype when 'd' then rowcast._base_type(typbasetype) else oid end
        from pg_type
        where oid = type);
end $$;

-- How a type's values become JSON. Both the daemon's rendering and the schemas go by this.
create or replace function rowcast._type_kind(type pg_type)
returns text
language sql stable
return case
    when (type).oid = 'bool'::regtype then 'boolean'
    when (type).oid in ('int2'::regtype, 'int4'::regtype) then 'integer'
    when (type).oid = 'int8'::regtype then 'bigint'
    when (type).oid in ('float4'::regtype, 'float8'::regtype) then 'float'
    when (type).oid = 'numeric'::regtype then 'numeric'
    when (type).oid in ('json'::regtype, 'jsonb'::regtype) then 'json'
    when (type).oid in ('timestamp'::regtype, 'timestamptz'::regtype) then 'timestamp'
    when (type).oid in ('int2vector'::regtype, 'oidvector'::regtype) then 'vector'
    when (type).typtype = 'd' then 'domain'
    when (type).typtype = 'c' then 'composite'
    when (type).typsubscript = 'array_subscript_handler'::regproc then 'array'
    else 'text' end;

-- The JSON Schema of a type's values other than null.
create or replace function rowcast._type_schema(type oid, numbers_as_strings boolean)
returns jsonb
language plpgsql stable set search_path = pg_catalog, pg_temp as $$
declare
    described constant pg_type := (select t from pg_type t where oid = type);
    kind constant text := rowcast._type_kind(described);
begin
    return case
        when kind = 'domain' then rowcast._type_schema(described.typbasetype, numbers_as_strings)
        when kind = 'boolean' then '{"type": "boolean"}'
        when kind in ('bigint', 'numeric') and numbers_as_strings then '{"type": "string"}'
        when kind in ('integer', 'bigint') then '{"type": "integer"}'
        when kind in ('float', 'numeric') then '{"type": ["number", "string"], "pattern": "^(NaN|-?Infinity)$"}'
        when kind = 'json' then '{}'
        -- Any array can have several dimensions.
        when kind in ('array', 'vector') then jsonb_build_object('type', 'array', 'items', jsonb_build_object(
            'anyOf', jsonb_build_array(
                rowcast._type_schema(described.typelem, numbers_as_strings), '{"type": ["null", "array"]}'::jsonb)))
        when kind = 'composite' then '{"type": ["object", "string"]}'
        else '{"type": "string"}' end;
end $$;

-- The present name of the column that one of the entity's names stood for. Null if it was dropped.
create or replace function rowcast._column_now(entity rowcast._entities, name name)
returns name
language sql stable
return (
    select attname
    from pg_attribute
    where attrelid = (entity).relation and attnum = ((entity).column_numbers ->> name)::int and not attisdropped);

-- All that an entity's versions depend on. The hidden columns are the excluded ones, under their given and their
-- present names, and those that an allow-list lacks. A partition has those of the tables above it too, and their masks.
create or replace view rowcast._entity_shapes as
select e.id, e.business, e.relation, e.numbers_as_strings,
       array(
           select hidden
           from rowcast._entities above
           cross join unnest(above.excluded_columns) given
           cross join unnest(array[given, rowcast._column_now(above, given)]) hidden
           where above.relation = any (rowcast._lineage(e.relation)::regclass[]) and hidden is not null
           union all
           select attname
           from rowcast._entities above
           join pg_attribute on attrelid = above.relation and attnum > 0 and not attisdropped
           where above.relation = any (rowcast._lineage(e.relation)::regclass[])
             and above.included_columns is not null
             and attnum not in (
                 select coalesce((above.column_numbers ->> given)::int, 0) from unnest(above.included_columns) given)
       ) as hidden_columns,
       array(select v from rowcast._versions v where v.entity_id = e.id) as versions,
       (select coalesce(jsonb_object_agg(masked, mask order by array_position('{last4,hash,redact}', mask)), '{}')
        from rowcast._entities above
        cross join jsonb_each_text(above.masked_columns) masks (given, mask)
        cross join unnest(array[given::name, rowcast._column_now(above, given::name)]) masked
        where above.relation = any (rowcast._lineage(e.relation)::regclass[]) and masked is not null) as masks
from rowcast._entities e;

create or replace function rowcast._shown_type(masks jsonb, name name, type oid)
returns oid
language sql stable
return case when masks ? name then 'text'::regtype::oid else type end;

-- The fields that the table's columns give now. A field's attnum follows its column through renames.
create or replace function rowcast._table_fields(shape rowcast._entity_shapes)
returns jsonb
language plpgsql stable set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan as $$
begin
    return to_jsonb(array(
        select jsonb_build_object(
            'name', attname,
            'column', attname,
            'attnum', attnum,
            'type', format_type(shown.type, null),
            'nullable', not attnotnull,
            'label', col_description(attrelid, attnum),
            'schema', rowcast._type_schema(shown.type, shape.numbers_as_strings))
            || jsonb_strip_nulls(jsonb_build_object(
                'modifier', case when shown.type = atttypid then nullif(atttypmod, -1) end))
        from pg_attribute, rowcast._shown_type(shape.masks, attname, atttypid) shown (type)
        where attrelid = shape.relation and attnum > 0 and not attisdropped and attname <> all (shape.hidden_columns)
        order by attnum));
end $$;

-- The first of the old fields that is missing from the new ones, or differs in one of `traits`.
create or replace function rowcast._broken_field(old_fields jsonb, new_fields jsonb, variadic traits text[])
returns text
language sql immutable
return (
    select was ->> 'name'
    from jsonb_array_elements(old_fields) was
    left join jsonb_array_elements(new_fields) now on now -> 'name' = was -> 'name'
    where now is null or exists (select from unnest(traits) trait where now -> trait is distinct from was -> trait)
    limit 1);

-- A field that was ever nullable stays so, because its version's older events must still fit.
create or replace function rowcast._carry_nullable(old_fields jsonb, new_fields jsonb)
returns jsonb
language sql immutable
return to_jsonb(array(
    select case
        when old_fields @> jsonb_build_array(jsonb_build_object('name', now -> 'name', 'nullable', true))
            then now || '{"nullable": true}'
        else now
    end
    from jsonb_array_elements(new_fields) now));

-- The version that an activation without a pin sends now. It may not be stored yet.
create or replace function rowcast._following_version(shape rowcast._entity_shapes)
returns rowcast._versions
language plpgsql stable set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan as $$
declare
    present constant jsonb := rowcast._table_fields(shape);
    last rowcast._versions;
begin
    select * into last from unnest(shape.versions) where event = '' and not declared order by version desc limit 1;
    if found and rowcast._broken_field(last.fields, present, 'type', 'schema') is null then
        last.fields := rowcast._carry_nullable(last.fields, present);
        return last;
    end if;
    return (
        shape.id, ''::text, (select coalesce(max(version), 0) + 1 from unnest(shape.versions)), false, present
    )::rowcast._versions;
end $$;

-- An event's version, by default its current one.
create or replace function rowcast._pick_version(shape rowcast._entity_shapes, name text, number integer)
returns rowcast._versions
language plpgsql stable set search_path = pg_catalog, pg_temp as $$
declare
    wanted rowcast._versions;
begin
    if not shape.business then
        wanted := rowcast._following_version(shape);
    end if;
    if wanted.version is null or wanted.version <> number then
        select *
        into wanted
        from unnest(shape.versions) v
        where v.event in ('', split_part(name, '.', -1)) and v.version = coalesce(number, v.version)
        order by v.version desc
        limit 1;
        if not found then
            perform rowcast._refuse(
                format('%s has no version v%s', name, number),
                'rowcast.catalog lists its versions.',
                'undefined_object');
        end if;
    end if;
    return wanted;
end $$;

create or replace function rowcast._schema(name text, description text, version rowcast._versions, relation regclass)
returns jsonb
language plpgsql stable set search_path = pg_catalog, pg_temp as $$
declare
    is_view constant boolean := exists (select from pg_class where oid = relation and relkind = 'v');
    is_business constant boolean := version.event <> '';
    word constant text := split_part(name, '.', -1);
    words constant jsonb := '{"type": "array", "items": {"type": "string"}}'::jsonb;
    data constant jsonb := (
        select jsonb_build_object(
            'type', 'object',
            'properties', coalesce(jsonb_object_agg(
                field ->> 'name',
                jsonb_strip_nulls(jsonb_build_object('description', field -> 'label')) || case
                    when field -> 'nullable' = 'true' and field -> 'schema' ? 'type'
                        then (field -> 'schema') || jsonb_build_object('type', field #> '{schema,type}' || '["null"]')
                    else field -> 'schema'
                end), '{}'),
            -- Any of a row's columns can be unavailable.
            'required', coalesce(
                jsonb_agg(field -> 'name') filter (where is_business and field -> 'nullable' = 'false'), '[]'))
        from jsonb_array_elements(version.fields) field);
    properties jsonb := jsonb_build_object(
        'event', jsonb_build_object('const', name),
        'version', jsonb_build_object('const', 'v' || version.version)
    ) || '{
        "control_number": {"type": "integer", "minimum": 0, "maximum": 9007199254740991},
        "category": {"type": "string"},
        "legal_entity": {"type": "string"},
        "source": {"type": "string"},
        "time": {"type": "string", "format": "date-time"},
        "transaction": {
            "type": "object",
            "properties": {
                "id": {"type": "integer"}, "lsn": {"type": "string"},
                "index": {"type": "integer"}, "last": {"const": true}},
            "required": ["id", "lsn"]},
        "correlation_id": {"type": "string"},
        "acting_user": {"type": "string"},
        "chain_depth": {"type": "integer"},
        "test": {"const": true}}';
begin
    if is_business then
        properties := properties
            || jsonb_build_object('data', data)
            || '{"key": {"type": "string"}, "parameters": {"type": "object"}}';
    elsif word = 'altered' then
        properties := properties || '{"data": {
            "type": "object",
            "properties": {
                "columns": {"type": "array", "items": {
                    "type": "object",
                    "properties": {"name": {"type": "string"}, "type": {"type": "string"}},
                    "required": ["name", "type"]}},
                "values_changed": {"type": "boolean"},
                "dropped": {"const": true}}}}';
    elsif word <> 'truncated' then
        properties := properties
            || jsonb_build_object('data', data, 'unavailable', words, 'malformed', words)
            || '{"key": {"type": "object"}, "coalesced": {"type": "integer"}, "masked": {"type": "object"}}'
            || '{"lsn": {"type": "integer"}}'
            || case word
                when 'updated'
                    then jsonb_build_object('before', data, 'changed', words) || '{"old_key": {"type": "object"}}'
                when 'deleted' then '{"still_exists": {"const": true}}'
                else '{}'
            end;
    end if;
    return jsonb_strip_nulls(jsonb_build_object('title', name, 'description', description)) || jsonb_build_object(
        'type', 'object',
        'properties', properties,
        'required', '["control_number", "event", "version", "category", "source", "time"]'::jsonb
                    || case when is_view then '[]' else '["transaction"]' end::jsonb
                    || case when properties ? 'data' then '["data"]' else '[]' end::jsonb);
end $$;
