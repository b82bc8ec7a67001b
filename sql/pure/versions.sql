-- A table's fields and versions.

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

-- Null for a kind whose schema depends on another type's.
create or replace function rowcast._scalar_schema(kind text, numbers_as_strings boolean)
returns jsonb
language sql immutable
return case kind
    when 'text' then '{"type": "string"}'::jsonb
    when 'timestamp' then '{"type": "string"}'
    when 'boolean' then '{"type": "boolean"}'
    when 'integer' then '{"type": "integer"}'
    when 'bigint' then case when numbers_as_strings then '{"type": "string"}' else '{"type": "integer"}' end::jsonb
    when 'numeric' then case
        when numbers_as_strings then '{"type": "string"}'
        else '{"type": ["number", "string"], "pattern": "^(NaN|-?Infinity)$"}' end::jsonb
    when 'float' then '{"type": ["number", "string"], "pattern": "^(NaN|-?Infinity)$"}'
    when 'json' then '{}'
    when 'composite' then '{"type": ["object", "string"]}'
end;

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
        -- Any array can have several dimensions.
        when kind in ('array', 'vector') then jsonb_build_object('type', 'array', 'items', jsonb_build_object(
            'anyOf', jsonb_build_array(
                rowcast._type_schema(described.typelem, numbers_as_strings), '{"type": ["null", "array"]}'::jsonb)))
        else rowcast._scalar_schema(kind, numbers_as_strings) end;
end $$;

-- The present name of the column that one of the entity's names stood for. Null if it was dropped.
create or replace function rowcast._column_now(entity rowcast._entities, name name)
returns name
language sql stable strict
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
           where above.relation = any (lineage) and hidden is not null
           union all
           select attname
           from rowcast._entities above
           join pg_attribute on attrelid = above.relation and attnum > 0 and not attisdropped
           where above.relation = any (lineage)
             and above.included_columns is not null
             and attnum not in (
                 select coalesce((above.column_numbers ->> given)::int, 0) from unnest(above.included_columns) given)
       ) as hidden_columns,
       array(select v from rowcast._versions v where v.entity_id = e.id) as versions,
       (select coalesce(jsonb_object_agg(masked, mask order by array_position('{last4,hash,redact}', mask)), '{}')
        from rowcast._entities above
        cross join jsonb_each_text(above.masked_columns) masks (given, mask)
        cross join unnest(array[given::name, rowcast._column_now(above, given::name)]) masked
        where above.relation = any (lineage) and masked is not null) as masks
from rowcast._entities e
cross join lateral (select rowcast._lineage(e.relation)::regclass[] offset 0) tables (lineage);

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
            'type', format_type(t.oid, null),
            'nullable', not attnotnull,
            'label', (
                select description
                from pg_description
                where (objoid, classoid, objsubid) = (attrelid, 'pg_class'::regclass, attnum)),
            -- Most columns then need no call.
            'schema', coalesce(
                rowcast._scalar_schema(rowcast._type_kind(t), shape.numbers_as_strings),
                rowcast._type_schema(t.oid, shape.numbers_as_strings)))
            || case when t.oid = atttypid and atttypmod <> -1 then jsonb_build_object('modifier', atttypmod)
                    else '{}' end
        from pg_attribute
        join pg_type t on t.oid = rowcast._shown_type(shape.masks, attname, atttypid)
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
    if last.fields = present then
        return last;
    elsif found and rowcast._broken_field(last.fields, present, 'type', 'schema') is null then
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
