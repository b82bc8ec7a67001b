-- Checks and applies one section of a configuration, through the API's own calls.

create or replace function rowcast._configured_id(caller regrole, endpoint text, listens boolean default false)
returns bigint
language plpgsql stable as $$
declare
    target constant bigint := rowcast._endpoint_id(caller, endpoint, listens => listens);
begin
    perform rowcast._refuse(format('%L belongs to a subscriber', endpoint), 'Leave it to them.')
    where not exists (select from rowcast._configured_endpoints where id = target);
    return target;
end $$;

-- `types` has each key's JSON types. With `open`, other keys are someone else's to check.
create or replace function rowcast._check_section(
    section jsonb,
    types jsonb,
    required text[] default '{}',
    open boolean default false)
returns void
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
declare
    known constant text[] := array(select jsonb_object_keys(types));
begin
    if jsonb_typeof(section) is distinct from 'object' then
        perform rowcast._refuse(
            'this is a value, and should be a section',
            format('Its keys are %s.', array_to_string(known, ', ')));
    end if;
    perform rowcast._refuse(
        format('there is no key %L here', key),
        concat(rowcast._suggestion(key, known), 'The keys are ', array_to_string(known, ', '), '.'))
    from jsonb_object_keys(section - known) key
    where not open or lower(key) = any (known);
    perform rowcast._refuse(format('the key %L is missing', key), 'Add it to this section.')
    from unnest(required) key
    where not section ? key;
    perform rowcast._refuse(
        format('the value of %L has the wrong type', key),
        format('Give %s.', case split_part(types ->> key, ' ', 1)
            when 'string' then 'text in quotes'
            when 'number' then 'a number without quotes'
            when 'boolean' then 'true or false, without quotes'
            when 'array' then case
                when key in ('activations', 'limits', 'subscriptions') then format('each a section [[%s]]', key)
                else 'a list, as in ["a", "b"]'
            end
            else format('a section [%s]', key)
        end))
    from jsonb_each(section)
    where strpos(types ->> key, jsonb_typeof(value)) = 0;
end $$;

-- A key that a section lacks keeps its value, unless it is pruned.
create or replace function rowcast._merged(present jsonb, section jsonb, prune boolean)
returns jsonb
language sql immutable
return case when prune or present is null or jsonb_typeof(section) <> 'object' then section else present || section end;

create or replace function rowcast._apply_endpoint(caller regrole, name text, section jsonb, listens boolean)
returns void
language plpgsql as $$
begin
    perform rowcast._check_section(section, '{"url": "string"}', '{url}', open => true);
    perform rowcast._put_endpoint(caller, name, section ->> 'url', section - 'url', listens, keep_secrets => true);
    perform rowcast._store_setting(caller, setting, null, name)
    from rowcast._configured_id(caller, name, listens) target
    left join rowcast._stored_settings on endpoint_id = target
    cross join jsonb_object_keys(settings) setting
    where not section ? setting;
end $$;

create or replace function rowcast._apply_event(caller regrole, name text, section jsonb)
returns void
language plpgsql as $$
begin
    perform rowcast._check_section(
        section, '{"description": "string", "company_specific": "boolean", "versions": "object"}', '{versions}');
    perform rowcast._define_event(
        caller,
        name, value, section ->> 'description', key, coalesce((section -> 'company_specific')::boolean, false))
    from jsonb_each(section -> 'versions');
end $$;

-- Adds one version of a table's history. One that this database has stays, because its consumers rely on it.
create or replace function rowcast._apply_version(target bigint, version text, given jsonb, declared boolean)
returns void
language plpgsql as $$
declare
    number constant integer := rowcast._version_number(version);
    present constant jsonb := (
        select fields from rowcast._versions v where (v.entity_id, v.event, v.version) = (target, '', number));
    wanted jsonb;
begin
    perform rowcast._check_section(given, '{}', open => true);
    perform rowcast._check_section(
        value,
        '{"column": "string", "type": "string", "schema": "string", "required": "boolean", "description": "string"}',
        '{type,schema}')
    from jsonb_each(given);
    perform rowcast._check_section((value ->> 'schema')::jsonb, '{}', open => true) from jsonb_each(given);
    wanted := to_jsonb(array(
        select jsonb_build_object(
            'name', key,
            'column', coalesce(value ->> 'column', key),
            'attnum', attnum,
            'type', value -> 'type',
            'nullable', value -> 'required' is distinct from 'true',
            'label', value -> 'description',
            'schema', (value ->> 'schema')::jsonb)
        from jsonb_each(given)
        left join pg_attribute
            on attrelid = (select relation from rowcast._entities where id = target)
            and attname = coalesce(value ->> 'column', key)
        order by attnum, key));
    if present is null then
        perform rowcast._store_version((target, '', number, declared, wanted));
    elsif rowcast._broken_field(wanted, present, 'schema') is not null then
        raise warning '% of % has other fields here than in the file, and keeps them',
            version, (select name from rowcast._entities where id = target);
    end if;
end $$;

-- Comes before all that names a view's entity.
create or replace function rowcast._apply_definition(
    caller regrole, name text, section jsonb, present jsonb, prune boolean)
returns void
language plpgsql as $$
declare
    wanted jsonb;
begin
    perform rowcast._check_section(section, '{
        "table": "string", "category": "string", "legal_entity_column": "string", "excluded_columns": "array",
        "old_row": "string", "numbers_as_strings": "boolean", "skip_unchanged": "boolean", "versions": "object",
        "version_history": "object", "root": "string", "key": "array", "joins": "object",
        "included_columns": "array", "masked_columns": "object"
    }');
    wanted := rowcast._merged(present, section, prune);
    perform rowcast._define_entity(caller, coalesce(section ->> 'table', name), s.root, s.key, s.joins)
    from jsonb_to_record(wanted) s (root text, key text[], joins jsonb)
    where section ?| '{root,key,joins}'
      and exists (
          select from unnest('{root,key,joins}'::text[]) part where wanted -> part is distinct from present -> part);
end $$;

create or replace function rowcast._apply_entity(caller regrole, name text, section jsonb)
returns void
language plpgsql as $$
declare
    subject constant text := coalesce(section ->> 'table', name);
begin
    perform rowcast._set_entity(
        caller,
        subject,
        case when section ? 'table' and name <> (select e.name from rowcast._entities e where id = target)
            then name
        end,
        coalesce(s.category, ''),
        coalesce(s.legal_entity_column, ''),
        coalesce(s.old_row, case when rowcast._is_view(target) then 'key' else 'full' end),
        coalesce(s.numbers_as_strings, false),
        coalesce(s.excluded_columns, '{}'),
        coalesce(s.skip_unchanged, false),
        coalesce(s.included_columns, '{}'),
        coalesce(s.masked_columns, '{}'))
    from
        rowcast._entity_id(subject) target,
        jsonb_to_record(section) s (
            category text, legal_entity_column text, old_row text, numbers_as_strings boolean, excluded_columns text[],
            skip_unchanged boolean, included_columns text[], masked_columns jsonb);
    perform rowcast._apply_version(rowcast._entity_id(name), key, value, (section -> 'versions' ? key) is true)
    from jsonb_each(section -> 'version_history');
    -- Otherwise the version that follows the table would be numbered after the declared ones.
    perform rowcast._keep_version(e)
    from rowcast._entities e
    where id = (select rowcast._entity_id(_apply_entity.name))
        and (not section -> 'versions' ?| '{v1,V1,1}' or section ? 'version_history');
    perform rowcast._define_version(caller, name, key, value)
    from jsonb_each(section -> 'versions')
    where (section -> 'version_history' ? key) is not true;
    perform rowcast._switch(rowcast._entity_id(name));
end $$;

-- Whether a section with `if_exists` names a table or an endpoint that is not here.
create or replace function rowcast._is_skipped(caller regrole, section jsonb)
returns boolean
language plpgsql as $$
begin
    if section -> 'if_exists' = 'true' then
        perform rowcast._entity_id(section ->> 'entity')
        where section ? 'entity' and not rowcast._is_pattern(section ->> 'entity');
        perform rowcast._endpoint_id(caller, section ->> 'endpoint') where section ? 'endpoint';
    end if;
    return false;
exception when undefined_table or undefined_object then
    raise warning 'a section with if_exists is skipped: %', sqlerrm;
    return true;
end $$;

-- The activations that a section stands for. An entity may be named as `entities` is about to name it.
create or replace function rowcast._wanted_activations(caller regrole, section jsonb, entities jsonb)
returns setof rowcast._activations
language plpgsql as $$
declare
    given record;
    wanted rowcast._activations;
    events text[];
    event text;
    is_for_updates boolean;
begin
    perform rowcast._check_section(section, '{
        "entity": "string", "endpoint": "string", "events": "array", "legal_entity": "string",
        "matching": "string object array", "matching_before": "string object array", "watch": "array",
        "version": "string number", "active": "boolean", "if_exists": "boolean", "excluding": "array"
    }', '{entity,endpoint}');
    if rowcast._is_pattern(section ->> 'entity') then
        return;
    end if;
    perform rowcast._refuse('excluding is for a pattern, such as sales.*', 'Leave it out.') where section ? 'excluding';
    select *
    into given
    from jsonb_to_record(section) s (
        entity text, endpoint text, events text[], legal_entity text,
        matching text, matching_before text, watch name[], version text, active boolean);
    select
        rowcast._entity_id(coalesce(entities -> given.entity ->> 'table', given.entity)),
        rowcast._configured_id(caller, given.endpoint),
        given.legal_entity,
        nullif(given.matching::jsonb, '{}'),
        rowcast._version_number(given.version),
        coalesce(given.active, true)
    into wanted.entity_id, wanted.endpoint_id, wanted.legal_entity, wanted.matching, wanted.version, wanted.active;
    events := rowcast._events(wanted.entity_id, given.events);
    foreach event in array events loop
        wanted.event := event;
        is_for_updates := event = 'updated' or 'updated' <> all (events);
        wanted.watch := coalesce(case when is_for_updates then given.watch end, '{}');
        wanted.matching_before := case when is_for_updates then nullif(given.matching_before::jsonb, '{}') end;
        return next wanted;
    end loop;
end $$;

create or replace function rowcast._apply_activation(caller regrole, wanted rowcast._activations)
returns void
language plpgsql as $$
begin
    perform
    from rowcast._activations
    where (entity_id, endpoint_id, event) = (wanted.entity_id, wanted.endpoint_id, wanted.event)
        and (legal_entity, matching, matching_before, watch, version, active) is not distinct from (
            wanted.legal_entity, wanted.matching, wanted.matching_before, wanted.watch, wanted.version, wanted.active);
    if found then
        delete from rowcast._pattern_lanes where (entity_id, endpoint_id) = (wanted.entity_id, wanted.endpoint_id);
        return;
    end if;
    perform rowcast._activate(
        caller,
        e.name, p.name, array[wanted.event], wanted.legal_entity,
        coalesce(wanted.matching, '{}'), wanted.watch, coalesce(wanted.version::text, ''),
        coalesce(wanted.matching_before, '{}'))
    from rowcast._entities e, rowcast._endpoints p
    where (e.id, p.id) = (wanted.entity_id, wanted.endpoint_id);
    if not wanted.active then
        update rowcast._activations
        set active = false
        where (entity_id, endpoint_id, event) = (wanted.entity_id, wanted.endpoint_id, wanted.event)
            and legal_entity is not distinct from wanted.legal_entity;
        perform rowcast._withdraw(wanted.entity_id);
    end if;
end $$;

-- Returns the pattern's id.
create or replace function rowcast._apply_pattern(caller regrole, section jsonb)
returns bigint
language plpgsql as $$
declare
    wanted rowcast._patterns;
    present rowcast._patterns;
begin
    perform rowcast._refuse('each table of a pattern has versions of its own', 'Leave version out.')
    where section ? 'version';
    select null::bigint, rowcast._pattern(entity), rowcast._configured_id(caller, endpoint), null::regrole,
           coalesce(active, true), rowcast._exclusions(excluding), rowcast._events(null, events), legal_entity,
           coalesce(matching::jsonb, '{}'), coalesce(matching_before::jsonb, '{}'), coalesce(watch, '{}')
    into wanted
    from jsonb_to_record(section) s (
        entity text, endpoint text, active boolean, excluding text[], events text[], legal_entity text, matching text,
        matching_before text, watch text[]);
    select * into present from rowcast._patterns where (pattern, endpoint_id) = (wanted.pattern, wanted.endpoint_id);
    perform rowcast._activate_pattern(caller, wanted)
    where (present.active, present.excluding, present.events @> wanted.events and present.events <@ wanted.events,
           present.legal_entity, present.matching, present.matching_before, present.watch)
        is distinct from (wanted.active, wanted.excluding, true, wanted.legal_entity, nullif(wanted.matching, '{}'),
                          nullif(wanted.matching_before, '{}'), nullif(wanted.watch, '{}'));
    return (select id from rowcast._patterns where (pattern, endpoint_id) = (wanted.pattern, wanted.endpoint_id));
end $$;

-- Returns the limit's scope and window, as _limit_scope has them.
create or replace function rowcast._apply_limit(caller regrole, section jsonb)
returns text
language plpgsql as $$
declare
    given record;
begin
    perform rowcast._check_section(
        section,
        '{"events": "number", "per": "string", "entity": "string", "endpoint": "string", "mode": "string",
          "if_exists": "boolean"}',
        '{events,per}');
    select *
    into given
    from jsonb_to_record('{"mode": "delay"}' || section) s (
        events bigint, per interval, entity text, endpoint text, mode text);
    given.entity := case
        when rowcast._is_pattern(given.entity) then rowcast._pattern(given.entity)
        when given.entity is not null then (rowcast._entity(rowcast._entity_id(given.entity))).name end;
    perform rowcast._store_limit(caller, given.events, given.per, given.entity, given.endpoint, given.mode)
    where not exists (
        select
        from rowcast._given_limits
        where (entity, endpoint, per, events, mode)
            is not distinct from (given.entity, given.endpoint, given.per, given.events, given.mode));
    return rowcast._limit_scope(given.entity, given.endpoint, given.per);
end $$;

create or replace function rowcast._limit_scope(entity text, endpoint text, per interval)
returns text
language sql stable
return array[entity, endpoint, justify_interval(per)::text]::text;
