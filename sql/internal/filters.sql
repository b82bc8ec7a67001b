-- An activation's filters, checked against the columns and put in the form that the daemon tests.

-- A filter is one object of tests that must all hold, or a list of such alternatives. They count from 0.
create or replace function rowcast._alternatives(matching jsonb)
returns table (place bigint, tests jsonb)
language sql immutable strict as $$
    select number - 1, tests
    from jsonb_array_elements(
        case jsonb_typeof(matching) when 'array' then matching else jsonb_build_array(matching) end
    ) with ordinality given (tests, number)
$$;

create or replace function rowcast._matched_columns(matching jsonb)
returns text[]
language sql immutable strict
return array(
    select distinct jsonb_object_keys(tests) from rowcast._alternatives(matching) where jsonb_typeof(tests) = 'object');

create or replace function rowcast._in_alternative(condition jsonb, place bigint)
returns jsonb
language sql immutable
return condition || jsonb_strip_nulls(jsonb_build_object('alternative', nullif(place, 0)));

-- The columns that an activation's filters read, and whether they need their values from before an update.
create or replace function rowcast._filtered_columns(activation rowcast._activations)
returns table (name text, needs_old_row boolean)
language sql immutable as $$
    select unnest(rowcast._matched_columns((activation).matching)), false
    union all
    select unnest((activation).watch::text[] || rowcast._matched_columns((activation).matching_before)), true
$$;

-- What a type's `=` overlooks in the text of its values.
create or replace function rowcast._folding(type oid)
returns text
language plpgsql stable as $$
begin
    return (
        select case typname when 'bpchar' then 'spaces' when 'citext' then 'case' when 'numeric' then 'zeros' end
        from pg_type
        where oid = rowcast._base_type(type));
end $$;

create or replace function rowcast._require_comparable(relation regclass, name text)
returns void
language plpgsql stable as $$
begin
    perform rowcast._refuse(
        format('%I has the collation %I, under which only PostgreSQL can tell whether two values are equal',
               name, collname),
        'Use a column with a deterministic collation, or of the type citext.')
    from pg_attribute
    join pg_collation c on c.oid = attcollation
    where attrelid = relation and attname = name and not collisdeterministic;
end $$;

-- A legal entity as the daemon compares it with a row's: in its column's own spelling, and with that type's folding.
create or replace function rowcast._legal_entity_test(
    entity rowcast._entities, legal_entity text, is_given boolean default false)
returns jsonb
language plpgsql stable set TimeZone = 'UTC' set DateStyle = 'ISO, MDY' as $$
declare
    type oid;
begin
    if legal_entity is not null then
        select rowcast._base_type(atttypid)
        into type
        from pg_attribute
        where attrelid = entity.relation and attname = entity.legal_entity_column;
    end if;
    if is_given and type is not null then
        perform rowcast._require_comparable(entity.relation, entity.legal_entity_column);
        perform rowcast._literal(entity.legal_entity_column, type, to_jsonb(legal_entity));
    end if;
    if type is null or type in ('text'::regtype, 'varchar'::regtype) then
        return to_jsonb(legal_entity);
    end if;
    -- Only built-in types, as in _literal. The column may have had another type when the legal entity was given.
    if type < 10000 then
        begin
            execute format('select format(''%%s'', $1::%s)', format_type(type, -1))
            into legal_entity
            using legal_entity;
        exception when data_exception then
            perform rowcast._refuse(sqlerrm, 'Give a value of the legal entity column.') where is_given;
        end;
    end if;
    return jsonb_strip_nulls(jsonb_build_object('name', legal_entity, 'folding', rowcast._folding(type)));
end $$;

-- A value of `matching` as the event would show it.
create or replace function rowcast._literal(name text, type oid, value jsonb)
returns jsonb
language plpgsql stable
set TimeZone = 'UTC' set IntervalStyle = postgres set lc_monetary = 'C' set bytea_output = hex as $$
declare
    base constant pg_type := (select t from pg_type t where oid = rowcast._base_type(type));
    literal jsonb := to_jsonb(value #>> '{}');
begin
    if jsonb_typeof(value) in ('array', 'object')
        or base.typcategory in ('A', 'C')
        or base.oid in ('json'::regtype, 'jsonb'::regtype)
    then
        perform rowcast._refuse(
            format('%I cannot be matched against %s', name, value),
            'Match a plain value, a list of them, null, or an object of gt, gte, lt, lte or not. '
            'Arrays and JSON match only null.');
    elsif base.typtype = 'e'
        and not exists (select from pg_enum where enumtypid = base.oid and enumlabel = value #>> '{}')
    then
        perform rowcast._refuse(
            format('%I is never %s', name, value),
            format('Give a value of %s.', base.oid::regtype));
    -- Only built-in types, because a cast to any other may run its owner's code.
    elsif base.oid < 10000 then
        execute format('select to_jsonb($1::%s)', case
            when base.oid in ('float4'::regtype, 'float8'::regtype)
                or base.typcategory = 'N' and base.typname like 'int_'
                then 'numeric'
            else format_type(base.oid, -1)
        end)
        into literal
        using value #>> '{}';
    end if;
    return literal;
end $$;

create or replace function rowcast._condition(name text, type oid, wanted jsonb)
returns jsonb
language plpgsql stable as $$
declare
    choices jsonb;
begin
    if jsonb_typeof(wanted) = 'object'
        and wanted ? 'not'
        and wanted - 'not' = '{}'
        and wanted #> '{not,not}' is null
    then
        return rowcast._condition(name, type, wanted -> 'not') || '{"negated": true}';
    elsif jsonb_typeof(wanted) = 'object' then
        if wanted = '{}'
            or wanted - '{gt,gte,lt,lte}'::text[] <> '{}'
            or wanted @? 'strict $.* ? (@.type() != "number")'
            or not rowcast._type_schema(type, false) -> 'type' ?| '{integer,number}'
        then
            perform rowcast._refuse(
                format('%I cannot be matched against %s', name, wanted),
                'Compare a numeric column with numbers, as in {"gte": 10, "lt": 100}, or negate with {"not": ...}.');
        end if;
        return jsonb_build_object(
            'column', name,
            'bounds', array(select jsonb_build_array(key, value) from jsonb_each_text(wanted)));
    elsif wanted = '[]' then
        perform rowcast._refuse(format('no value of %I is in an empty list', name), 'Give at least one.');
    end if;
    select jsonb_agg(case when choice <> 'null' then rowcast._literal(name, type, choice) end)
    into choices
    from jsonb_array_elements(
        case jsonb_typeof(wanted) when 'array' then wanted else jsonb_build_array(wanted) end) choice;
    return jsonb_build_object(
        'column', name,
        'null', choices @> '[null]',
        'folding', nullif(rowcast._folding(type), 'zeros'),
        'numbers', array(
            select choice::text
            from jsonb_array_elements(choices) choice
            where jsonb_typeof(choice) = 'number'),
        'others', array(
            select choice::text
            from jsonb_array_elements(choices) choice
            where jsonb_typeof(choice) in ('string', 'boolean')));
end $$;

create or replace function rowcast._conditions(entity rowcast._entities, event text, matching jsonb)
returns jsonb
language plpgsql stable as $$
declare
    conditions jsonb := '[]'::jsonb;
    wanted record;
    type text;
    condition jsonb;
begin
    if matching = '[]' or octet_length(matching::text) > 65536 or matching <> '{}' and exists (
        select from rowcast._alternatives(matching) where jsonb_typeof(tests) <> 'object' or tests = '{}')
    then
        perform rowcast._refuse(
            'matching is not a JSON object of at most 64 kB, or a list of such objects that each test something',
            'Write it like {"status": "paid"}, or [{"status": "paid"}, {"total": {"gte": 1000}}].');
    end if;
    for wanted in select place, key, value from rowcast._alternatives(matching), jsonb_each(tests) loop
        if entity.business then
            select field ->> 'type'
            into type
            from rowcast._versions v, jsonb_array_elements(v.fields) field
            where v.entity_id = entity.id and v.event = _conditions.event and field ->> 'name' = wanted.key
            order by v.version desc;
            perform rowcast._refuse(
                format('%s.%s has no field %L', entity.name, event, wanted.key),
                'See rowcast.catalog.')
            where type is null;
            -- A business event's times and UUIDs stay as they were written.
            condition := rowcast._condition(
                wanted.key,
                (case when type in ('date', 'timestamptz', 'uuid') then 'text' else type end)::regtype,
                wanted.value);
        else
            perform rowcast._require_comparable(entity.relation, wanted.key) where wanted.value <> 'null';
            condition := rowcast._condition(
                wanted.key, rowcast._require_column(entity.relation, wanted.key), wanted.value);
        end if;
        conditions := conditions || rowcast._in_alternative(condition, wanted.place);
    end loop;
    return conditions;
end $$;

-- Refuses active filters that would reveal an excluded column, or need a value that is never sent.
create or replace function rowcast._check_filters(entity rowcast._entities)
returns void
language plpgsql stable as $$
begin
    perform rowcast._refuse(format('%s.%s cannot be filtered by %I: %s', entity.name, a.event, name, cause), remedy)
    from rowcast._activations a,
         rowcast._filtered_columns(a) used,
         lateral (values
             (name = any (rowcast._hidden_columns(entity)), 'it is excluded', 'Filter by another column.'),
             (entity.old_row = 'key'
                  and not rowcast._is_view(entity.id)
                  and (needs_old_row or a.event = 'deleted' and name <> all (rowcast._key_columns(entity.relation))),
              'that needs the old row',
              'Use old_row => ''full'', or leave this event out.'),
             (exists (
                  select
                  from pg_attribute
                  where attrelid = entity.relation
                    and attname = name
                    and attgenerated <> ''
                    and attnum not in (select attnum from rowcast._streamed_columns(entity.relation))),
              'PostgreSQL does not send this generated column',
              'Filter by the columns that it is made from.')
         ) checks (failed, cause, remedy)
    where a.entity_id = entity.id and a.active and failed;
end $$;
