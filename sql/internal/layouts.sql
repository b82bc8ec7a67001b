-- The types of events' fields, for the formats that go by them. The daemon reads them again when their stamp changes.

create or replace function rowcast._formats_need_layouts()
returns boolean
language sql stable
return exists (
    select from rowcast._endpoints where not removed and options ->> 'format' in ('debezium', 'dynamics'));

create or replace function rowcast._layouts_stamp()
returns text
language sql stable
return case when rowcast._formats_need_layouts() then (
    select concat(count(*), ':', sum(xmin::text::bigint))
    from (
        select xmin from rowcast._versions
        union all
        select xmin from rowcast._entities
        union all
        select xmin from pg_attrdef where adrelid in (select relation from rowcast._entities)
        union all
        select xmin from pg_enum) parts)
end;

-- Must follow each change to a version, so that the daemon knows it before it sends its events. The DDL guard
-- gets here in the application's transaction, which could not be prepared after a notification.
create or replace function rowcast._layouts_changed()
returns void
language plpgsql as $$
begin
    perform rowcast._signal('config', pg_current_xact_id()::text) where rowcast._formats_need_layouts();
end $$;

-- Each type by the name that versions give it, as the scalar behind its domains, or that of its elements.
create or replace view rowcast._scalar_types as
with recursive resolved (oid, base, modifier) as (
    select oid, oid, -1 from pg_type where typtype in ('b', 'd', 'e', 'r')
    union all
    select r.oid, typbasetype, greatest(r.modifier, typtypmod)
    from resolved r
    join pg_type t on t.oid = r.base and typtype = 'd')
select r.oid, format_type(r.oid, null) as name, r.oid = r.base as is_plain, nullif(r.modifier, -1) as modifier,
       jsonb_build_object(
           'type_name', case when scalar.typtype in ('b', 'r') then scalar.typname end,
           'is_array', scalar.oid <> own.oid,
           'labels', (select array_agg(enumlabel order by enumsortorder) from pg_enum where enumtypid = scalar.oid)
       ) as described
from resolved r
join pg_type own on own.oid = r.base and own.typtype <> 'd'
join pg_type scalar
    on scalar.oid = case when rowcast._type_kind(own) = 'array' then own.typelem else own.oid end
    and scalar.typtype <> 'c';

-- What a version does not keep comes from its column, for as long as that is there and has its type.
-- Like stored events, older versions lose the columns that are hidden now, and show masked ones as text.
create or replace function rowcast._layouts()
returns jsonb
language plpgsql stable set jit = off as $$
begin
    return to_jsonb(array(
        with types as materialized (select * from rowcast._scalar_types)
        select jsonb_build_object(
            'entity_id', v.entity_id,
            'event', v.event,
            'version', v.version,
            'database', current_database(),
            'schema', coalesce(min(n.nspname::text), e.table_schemas[cardinality(e.table_schemas)], ''),
            'table', coalesce(min(c.relname::text), e.table_names[cardinality(e.table_names)], ''),
            'fields', coalesce(array_remove(array_agg(jsonb_strip_nulls(
              coalesce(t.described, '{}') || jsonb_build_object(
                'name', field -> 'name',
                'modifier', coalesce(nullif(a.atttypmod, -1), t.modifier, (field ->> 'modifier')::integer),
                'is_required', field -> 'nullable' = 'false',
                'is_generated', a.attgenerated <> '',
                'default', case
                    when t.is_plain and a.attgenerated = '' and not is_masked then pg_get_expr(adbin, 0) end))
                order by place) filter (where not is_hidden), '{}'), '{}'))
        from rowcast._versions v
        join rowcast._entities e on e.id = v.entity_id
        left join pg_class c on c.oid = e.relation
        left join pg_namespace n on n.oid = c.relnamespace
        left join lateral (
            select hidden_columns, masks
            from rowcast._entity_shapes
            where id = e.id
              and (e.excluded_columns <> '{}' or e.included_columns is not null or e.masked_columns <> '{}'
                   or exists (select from pg_inherits where inhrelid = c.oid))
            offset 0) private on true
        left join jsonb_array_elements(v.fields) with ordinality fields (field, place) on true
        left join pg_attribute now
            on (now.attrelid, now.attnum) = (c.oid, (field ->> 'attnum')::smallint) and not now.attisdropped
        cross join lateral (
            select (name = any (hidden_columns)) is true, (masks ? name) is true
            from coalesce(now.attname, (field ->> 'column')::name) name) privacy (is_hidden, is_masked)
        -- A business event names it so.
        left join types t on t.name = case
            when is_masked then 'text'
            else coalesce(nullif(field ->> 'type', 'timestamptz'), 'timestamp with time zone') end
        left join pg_attribute a on (a.attrelid, a.attnum, a.atttypid) = (c.oid, now.attnum, t.oid)
        left join pg_attrdef on (adrelid, adnum) = (a.attrelid, a.attnum)
        group by v.entity_id, v.event, v.version, e.id));
end $$;
