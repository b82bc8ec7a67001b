-- Unlike a join, it sees an entity that its own statement has just made.
create or replace function rowcast._entity(target bigint)
returns rowcast._entities
language plpgsql as $$
begin
    return (select e from rowcast._entities e where id = target);
end $$;

create or replace function rowcast._check_table(relation regclass)
returns void
language plpgsql stable as $$
begin
    perform rowcast._refuse(format('%s is %s', relation, what), remedy, 'wrong_object_type')
    from pg_class, lateral (values
        (relkind = 'v', 'a view that is no entity yet',
            format('Name its root table first: select rowcast.define_entity(%L, root => ''...'');', relation)),
        (relkind = 'm', 'a materialized view, and changes without a trace in the WAL',
            'Make an ordinary view of its query, and give that to rowcast.define_entity.'),
        (relkind not in ('r', 'p'), 'not a table', 'Activate an ordinary or a partitioned table.'),
        (relpersistence = 'u', 'unlogged, so its changes never reach the WAL',
            format('Run: ALTER TABLE %s SET LOGGED;', relation)),
        (relpersistence = 't', 'temporary, so its changes never reach the WAL', 'Activate a permanent table.'),
        (oid < 16384 or relnamespace in ('rowcast'::regnamespace, 'information_schema'::regnamespace),
            'a system table', 'Activate one of the application''s tables.')
    ) checks (failed, what, remedy)
    where oid = relation and failed
    limit 1;
end $$;

-- The column's type.
create or replace function rowcast._require_column(relation regclass, name text)
returns oid
language plpgsql stable as $$
declare
    type constant oid := (
        select atttypid
        from pg_attribute
        where attrelid = relation and attname = name and attnum > 0 and not attisdropped
    );
begin
    if type is null then
        perform rowcast._refuse(
            format('%s has no column %L', relation, name),
            format('Its columns are %s.', (
                select string_agg(attname, ', ' order by attnum)
                from pg_attribute
                where attrelid = relation and attnum > 0 and not attisdropped
            )),
            'undefined_column');
    end if;
    return type;
end $$;

-- Points an entity at a table, under the name that the table has now.
create or replace function rowcast._bind(target bigint, new_relation regclass)
returns void
language plpgsql as $$
begin
    update rowcast._entities e
    set relation = c.oid,
        table_schemas = array[n.nspname],
        table_names = array[c.relname],
        membership = case when e.relation = new_relation then e.membership end
    from pg_class c
    join pg_namespace n on n.oid = c.relnamespace
    where e.id = target and c.oid = new_relation;
end $$;

-- Remembers which columns the entity's names stand for. A name that the table lacks stands for none.
create or replace function rowcast._number_columns(target bigint, names name[])
returns void
language plpgsql as $$
begin
    update rowcast._entities e
    set column_numbers = (
        select coalesce(
            jsonb_object_agg(name, case when name = any (names) then to_jsonb(attnum) else column_numbers -> name end),
            '{}')
        from unnest(rowcast._named_columns(e)) name
        left join pg_attribute on attrelid = e.relation and attname = name
        where name is not null
    )
    where id = target;
end $$;

create or replace function rowcast._table_entity_id(found_table regclass)
returns bigint
language plpgsql as $$
declare
    qualified record;
    target bigint;
begin
    select n.nspname, c.relname, rowcast._default_name(n.nspname, c.relname) as name
    into qualified
    from pg_class c
    join pg_namespace n on n.oid = c.relnamespace
    where c.oid = found_table;
    insert into rowcast._entities (name, relation, table_schemas, table_names)
    select qualified.name, found_table, array[qualified.nspname], array[qualified.relname]
    where not exists (select from rowcast._entities where relation = found_table)
    on conflict do nothing;
    select id
    into target
    from (
        select id from rowcast._entities where relation = found_table
        union all
        select id
        from rowcast._entities e
        where qualified.relname = any (table_names) and rowcast._replacement(e) = found_table
    ) either
    limit 1;
    if not found then
        perform rowcast._refuse(
            format('the name %s belongs to the entity of another table', qualified.name),
            format('Rename that one: select rowcast.set_entity(%L, name => ''...'');', qualified.name),
            'duplicate_object');
    end if;
    return target;
end $$;

-- The entity with this name, or of this table. A table becomes an entity when it is first named.
create or replace function rowcast._entity_id(given text)
returns bigint
language plpgsql as $$
declare
    target bigint := (select id from rowcast._entities where name = given);
    found_table regclass;
begin
    if target is null then
        found_table := rowcast._find_table(given);
        perform rowcast._check_table(found_table)
        where not exists (select from rowcast._entities where relation = found_table and rowcast._is_view(id));
        target := rowcast._table_entity_id(found_table);
    end if;
    return target;
end $$;

-- An entity that sends nothing follows its name to a new table. Whoever may read that can then read the former one's
-- stored events, so only someone who could already makes it follow.
create or replace function rowcast._entity_in_use(caller regrole, target bigint)
returns rowcast._entities
language plpgsql as $$
declare
    entity constant rowcast._entities := (select e from rowcast._entities e where id = target);
begin
    if rowcast._replacement(entity) is null or rowcast._is_active(target) or rowcast._is_view(target) then
        return entity;
    end if;
    perform rowcast._require_read(caller, target)
    where exists (select from rowcast._waiting where entity_id = target)
       or exists (select from rowcast._errors where entity_id = target)
       or exists (select from rowcast._history where entity_id = target);
    perform rowcast._follow_name(entity);
    return (select e from rowcast._entities e where id = target);
end $$;

create or replace function rowcast._follow_name(entity rowcast._entities)
returns void
language plpgsql as $$
declare
    replacement constant regclass := rowcast._replacement(entity);
begin
    update rowcast._entities
    set relation = null
    where relation = replacement and membership is null and not rowcast._is_active(id);
    -- Two activated tables that swapped names each keep their own entity.
    if exists (select from rowcast._entities where relation = replacement) then
        perform rowcast._bind(entity.id, entity.relation);
        return;
    end if;
    if exists (select from rowcast._memberships where relation = entity.relation) then
        perform rowcast._lock_routing(), rowcast._lock_table(entity.relation, 'share', 6);
        perform set_config('rowcast.reconciling', 'on', true);
        execute format('alter publication rowcast drop table only %s', entity.relation);
        perform set_config('rowcast.reconciling', '', true);
    end if;
    perform rowcast._check_table(replacement) where not rowcast._is_view(entity.id);
    perform
        rowcast._bind(entity.id, replacement),
        rowcast._number_columns(entity.id, rowcast._named_columns(entity));
    perform rowcast._number_fields(entity.id);
end $$;

-- Arguments left null stay as they are. An empty one clears what it stands for.
create or replace function rowcast._set_entity(
    caller regrole,
    entity text,
    name text,
    category text,
    legal_entity_column text,
    old_row text,
    numbers_as_strings boolean,
    excluded_columns text[],
    skip_unchanged boolean,
    included_columns text[],
    masked_columns jsonb)
returns void
language plpgsql as $$
#variable_conflict use_variable
declare
    target constant bigint := (rowcast._entity_in_use(caller, rowcast._entity_id(entity))).id;
    masks constant jsonb := rowcast._masks(masked_columns);
    changed rowcast._entities;
    lacks_old_rows boolean;
    reading_view bigint;
begin
    excluded_columns := case when excluded_columns is not null then array(select unnest(excluded_columns)) end;
    included_columns := case when included_columns is not null then array(select unnest(included_columns)) end;
    if (select business from rowcast._entities where id = target) then
        perform rowcast._refuse(
            format('%s is a business subject, not a table', entity),
            'Change its events with rowcast.define_event.');
    elsif name ~* '^rowcast(\.|$)' or name !~ '^[^.[:cntrl:]]+(\.[^.[:cntrl:]]+)*$' or octet_length(name) > 200 then
        perform rowcast._refuse(
            format('%L cannot name an entity', name),
            'Use words joined by dots, in at most 200 bytes, not starting with rowcast.');
    elsif exists (select from rowcast._entities e where name = any (e.former_names || e.name) and e.id <> target) then
        perform rowcast._refuse(
            format('another entity is or was named %s', name),
            'Choose another name.',
            'duplicate_object');
    elsif lower(old_row) not in ('full', 'key') then
        perform rowcast._refuse(format('old_row cannot be %L', old_row), 'Give full or key.');
    end if;
    perform rowcast._check_mask_secret()
    where masks @? '$.* ? (@ == "hash")' and not (rowcast._entity(target)).masked_columns @> masks;
    perform rowcast._lock_routing(), rowcast._switch(target);
    update rowcast._entities e
    set name = coalesce(name, e.name),
        former_names = case when name <> e.name then e.former_names || e.name else e.former_names end,
        category = nullif(coalesce(category, e.category), ''),
        legal_entity_column = nullif(coalesce(legal_entity_column, e.legal_entity_column), ''),
        old_row = coalesce(lower(old_row), e.old_row),
        numbers_as_strings = coalesce(numbers_as_strings, e.numbers_as_strings),
        skip_unchanged = coalesce(skip_unchanged, e.skip_unchanged),
        excluded_columns = coalesce(excluded_columns::name[], e.excluded_columns),
        formerly_excluded = case when excluded_columns is null then e.formerly_excluded else '{}' end,
        included_columns = nullif(coalesce(included_columns::name[], e.included_columns), '{}'),
        masked_columns = coalesce(masks, e.masked_columns)
    where e.id = target
    returning * into changed;
    perform rowcast._require_read(caller, target);
    perform rowcast._number_columns(
        target,
        (excluded_columns || included_columns || legal_entity_column)::name[]
            || array(select jsonb_object_keys(masks)::name));
    perform rowcast._check_private_columns(changed, excluded_columns::name[], included_columns::name[], masks);
    perform rowcast._bind(target, changed.relation) where name is not null;
    lacks_old_rows := changed.old_row = 'key' and not rowcast._is_view(target);
    if changed.skip_unchanged and lacks_old_rows then
        perform rowcast._refuse(
            'with old_row => ''key'' an update does not show whether it has changed anything',
            'Use old_row => ''full'', or skip_unchanged => false.');
    elsif changed.legal_entity_column is null then
        perform rowcast._refuse(
            format('%s has activations for single legal entities', changed.name),
            'Remove them first.')
        from rowcast._activations a
        where a.entity_id = target and a.legal_entity is not null;
    elsif legal_entity_column is not null and not exists (
        select
        from pg_attribute
        where attrelid = changed.relation
            and attname = changed.legal_entity_column
            and attnum > 0
            and attgenerated = ''
    ) then
        perform rowcast._refuse(
            format('%s has no ordinary column %I', changed.relation, changed.legal_entity_column),
            'Name the column that holds the legal entity.',
            'undefined_column');
    elsif lacks_old_rows and changed.legal_entity_column <> all (rowcast._key_columns(changed.relation)) then
        perform rowcast._refuse(
            'with old_row => ''key'' a deleted row''s legal entity would be unknown',
            'Use old_row => ''full'', or a legal entity column that is part of the key.');
    end if;
    perform rowcast._audit(caller, 'set_entity', jsonb_build_object(
        'entity', entity,
        'name', name,
        'category', category,
        'legal_entity_column', legal_entity_column,
        'old_row', old_row,
        'numbers_as_strings', numbers_as_strings,
        'excluded_columns', excluded_columns,
        'included_columns', included_columns,
        'masked_columns', masks,
        'skip_unchanged', skip_unchanged));
    perform rowcast._publish(caller, target) where rowcast._is_active(target);
    perform rowcast._switch(e.id)
    from (select relation from rowcast._tree(changed.relation) union select changed.relation) t
    join rowcast._entities e using (relation)
    where e.id <> target or not rowcast._is_active(target);
    for reading_view in
        select entity_id
        from rowcast._views v
        where old_row is not null
          and v.problem is null
          and v.reading_id is not null
          and exists (select from rowcast._view_sources s where (s.entity_id, s.source_id) = (v.entity_id, target))
    loop
        perform rowcast._put_in_order(reading_view, 6);
        perform rowcast._require_followed(reading_view);
    end loop;
end $$;

create or replace function rowcast._set_source(caller regrole, source text)
returns void
language plpgsql as $$
begin
    if (length(source) between 1 and 200) is not true then
        perform rowcast._refuse('the source needs a name', 'Give 1 to 200 characters.');
    end if;
    perform rowcast._lock_routing();
    update rowcast._installation set source = _set_source.source;
    perform rowcast._audit(caller, 'set_source', jsonb_build_object('source', source)), rowcast._switch_source();
end $$;
