-- The configuration follows a column or an enum's label that is renamed.
--
-- Invariant: a column is known by its number, and a label by its OID. _table_states has the names that these had when
-- the configuration last named them, and both change in one transaction.

-- What a type's values depend on besides the type itself: each label's text, and each attribute.
create or replace function rowcast._type_parts(type oid)
returns jsonb
language plpgsql stable as $$
begin
    if type < 16384 then
        return null;
    end if;
    return (
        with recursive inside (oid) as (
            select type
            union
            select part
            from inside
            join pg_type t using (oid), lateral (
                select unnest(array[t.typbasetype, t.typelem])
                union all
                select atttypid from pg_attribute where attrelid = t.typrelid and attnum > 0) parts (part)
            where part >= 16384)
        select jsonb_object_agg(id, name)
        from inside
        join pg_type t using (oid), lateral (
            select e.oid::text, enumlabel::text from pg_enum e where enumtypid = t.oid
            union all
            select 'type ' || t.oid, string_agg(concat(attname, ' ', atttypid), ', ' order by attnum)
            from pg_attribute
            where attrelid = t.typrelid and attnum > 0 and not attisdropped
            having count(*) > 0) parts (id, name));
end $$;

-- A table's columns by their numbers. `edition` changes with any ALTER of the column.
create or replace function rowcast._column_states(relation regclass)
returns jsonb
language plpgsql stable set quote_all_identifiers = off as $$
begin
    return (
        select coalesce(jsonb_object_agg(attnum, jsonb_strip_nulls(jsonb_build_object(
            'name', attname,
            'type', format_type(atttypid, atttypmod),
            'edition', xmin::text,
            'parts', rowcast._type_parts(atttypid)))), '{}')
        from pg_attribute
        where attrelid = relation and attnum > 0 and not attisdropped);
end $$;

create or replace function rowcast._renamed(name text, names jsonb)
returns text
language sql immutable
return coalesce(names ->> name, name);

-- One column's test in `matching`, with its labels renamed.
create or replace function rowcast._relabelled(test jsonb, labels jsonb)
returns jsonb
language plpgsql immutable as $$
begin
    return case jsonb_typeof(test)
        when 'string' then to_jsonb(rowcast._renamed(test #>> '{}', labels))
        when 'array' then (select jsonb_agg(rowcast._relabelled(value, labels)) from jsonb_array_elements(test))
        when 'object' then (select jsonb_object_agg(key, rowcast._relabelled(value, labels)) from jsonb_each(test))
        else test end;
end $$;

-- A filter under its columns' new names and types. One that no longer fits needs a column that no row has, so that its
-- events are logged and not lost.
create or replace function rowcast._followed_filter(
    entity rowcast._entities, inout matching jsonb, names jsonb, labels jsonb, out conditions jsonb)
language plpgsql stable as $$
declare
    test record;
    condition jsonb;
begin
    select case jsonb_typeof(matching) when 'array' then jsonb_agg(renamed) else jsonb_agg(renamed) -> 0 end
    into matching
    from rowcast._alternatives(matching), lateral (
        select jsonb_object_agg(
            case
                when not names ? key and to_jsonb(key) in (select taken.value from jsonb_each(names) taken)
                    then key || ' that was dropped'
                else rowcast._renamed(key, names) end,
            rowcast._relabelled(value, labels -> key))
        from jsonb_each(tests)) followed (renamed);
    conditions := '[]';
    for test in select place, key, value from rowcast._alternatives(matching), jsonb_each(tests) loop
        begin
            condition := rowcast._conditions(entity, null, jsonb_build_object(test.key, test.value)) -> 0;
        exception when undefined_column then
            condition := jsonb_build_object('column', test.key);
        when data_exception then
            condition := jsonb_build_object('column', test.key || ' of its former type');
        end;
        conditions := conditions || rowcast._in_alternative(condition, test.place);
    end loop;
end $$;

create or replace function rowcast._follow_renames(entity rowcast._entities, before jsonb, present jsonb)
returns void
language plpgsql as $$
declare
    names constant jsonb := (
        select jsonb_object_agg(value ->> 'name', present -> key -> 'name')
        from jsonb_each(before)
        where value -> 'name' <> present -> key -> 'name');
    -- By the column's former name.
    labels constant jsonb := (
        select jsonb_object_agg(was.value ->> 'name', (
            select jsonb_object_agg(part.value, present -> was.key -> 'parts' -> part.key)
            from jsonb_each_text(was.value -> 'parts') part
            where part.value <> present -> was.key -> 'parts' ->> part.key))
        from jsonb_each(before) was
        where was.value -> 'parts' <> present -> was.key -> 'parts');
    legal_entities constant jsonb := labels -> entity.legal_entity_column;
    holder text;
begin
    update rowcast._activations a
    set (matching, conditions) = (select * from rowcast._followed_filter(entity, a.matching, names, labels)),
        (matching_before, conditions_before) = (
            select * from rowcast._followed_filter(entity, a.matching_before, names, labels)),
        watch = array(select rowcast._renamed(name, names) from unnest(a.watch) name)
    where entity_id = entity.id and exists (select from rowcast._filtered_columns(a));
    update rowcast._backfills b
    set (matching, conditions) = (select * from rowcast._followed_filter(entity, b.matching, names, labels))
    where entity_id = entity.id and matching is not null;
    update rowcast._versions v
    set fields = to_jsonb(array(
        select field || jsonb_strip_nulls(jsonb_build_object('column', present -> (field ->> 'attnum') -> 'name'))
        from jsonb_array_elements(v.fields) field))
    where entity_id = entity.id and event = '' and names is not null;
    foreach holder in array '{_activations,_assignments,_entitlements,_subscriptions,_backfills}'::text[] loop
        exit when jsonb_typeof(legal_entities) is distinct from 'object';
        execute format(
            'update rowcast.%I set legal_entity = $2 ->> legal_entity where entity_id = $1 and $2 ? legal_entity',
            holder)
        using entity.id, legal_entities;
    end loop;
    update rowcast._entities e
    set excluded_columns = array(
            select coalesce(rowcast._column_now(e, name), name) from unnest(excluded_columns) name),
        formerly_excluded = formerly_excluded || array(
            select name
            from unnest(excluded_columns) name
            where rowcast._column_now(e, name) <> name
              and to_jsonb(name) not in (select taken.value from jsonb_each(names) taken)),
        included_columns = nullif(
            array(select coalesce(rowcast._column_now(e, name), name) from unnest(included_columns) name), '{}'),
        masked_columns = (
            select coalesce(jsonb_object_agg(name, value order by is_present), '{}')
            from jsonb_each(masked_columns),
                 lateral (values (key::name, false), (rowcast._column_now(e, key::name), true)) n (name, is_present)
            where case when is_present then name is not null
                       else to_jsonb(name) not in (select taken.value from jsonb_each(names) taken) end),
        legal_entity_column = coalesce(rowcast._column_now(e, legal_entity_column), legal_entity_column),
        column_numbers = (
            select jsonb_object_agg(coalesce(rowcast._column_now(e, key), key), value order by value)
            from jsonb_each(column_numbers))
    where id = entity.id
      and exists (select from jsonb_object_keys(column_numbers) name where rowcast._column_now(e, name) <> name);
    -- A migration often renames a column aside, and copies it to a new one of its name.
    update rowcast._entities e
    set (excluded_columns, formerly_excluded) = (
        select e.excluded_columns || array_agg(distinct name) filter (where is_back),
               coalesce(array_agg(name) filter (where not is_back), '{}')
        from unnest(e.formerly_excluded) name,
             jsonb_path_exists(present, '$.* ? (@.name == $name)', jsonb_build_object('name', name)) is_back
        where name <> all (e.excluded_columns))
    where id = entity.id and formerly_excluded <> '{}';
end $$;

-- Brings the state of an entity's table up to date, follows what was renamed, and returns the old and the new.
create or replace function rowcast._note_columns(target bigint)
returns rowcast._table_states[]
language plpgsql as $$
declare
    before rowcast._table_states;
    present rowcast._table_states;
    entity rowcast._entities;
    is_locked boolean := false;
begin
    loop
        select * into entity from rowcast._entities where id = target;
        select * into before from rowcast._table_states where entity_id = target;
        present := (target, entity.relation, rowcast._column_states(entity.relation),
                    rowcast._is_active(target) or rowcast._feeds_view(entity), before.problem);
        -- A dump numbers the columns afresh, so a copy waits for its recovery.
        if entity.business or present is not distinct from before
            or before.columns <> present.columns and exists (select from rowcast._stream_gaps where code = 'copy')
        then
            return array[before, before];
        end if;
        exit when is_locked or before.entity_id is null;
        perform from rowcast._installation for no key update;
        is_locked := true;
    end loop;
    if before.entity_id is null or before.relation = present.relation and before.columns <> present.columns then
        perform rowcast._follow_renames(entity, coalesce(before.columns, present.columns), present.columns);
    end if;
    insert into rowcast._table_states
    select (present).*
    on conflict (entity_id) do update
    set (relation, columns, is_active) = (excluded.relation, excluded.columns, excluded.is_active);
    return array[before, present];
end $$;
