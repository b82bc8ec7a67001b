-- Applying a configuration makes the API's own calls, and reports how the export changed.

-- An export's items, each under a name that tells it from the others of its kind. Sections of activations, which may
-- be thousands, are left out if `other` has them too.
create or replace function rowcast._items(export jsonb, other jsonb)
returns table (place integer, kind text, name text, value jsonb)
language sql immutable as $$
    select place::int, kind, key, value
    from
        unnest(
            '{settings,endpoints,listeners,events,entities}'::text[],
            '{setting,endpoint,listener,event,entity}'::text[]
        ) with ordinality k (part, kind, place),
        jsonb_each(export -> part)
    union all
    select 6, 'activation',
        concat(a ->> 'entity', '.', event, ' for ' || (a ->> 'legal_entity'), ' to ', a ->> 'endpoint'),
        a - '{entity,endpoint,events,legal_entity}'::text[]
    from (
        select jsonb_array_elements(export -> 'activations')
        except
        select jsonb_array_elements(other -> 'activations')
    ) sections (a), jsonb_array_elements_text(a -> 'events') event
    union all
    select 7, 'limit',
        concat('per ', l ->> 'per', ' for ' || (l ->> 'entity'), ' to ' || (l ->> 'endpoint')),
        l - '{per,entity,endpoint}'::text[]
    from jsonb_array_elements(export -> 'limits') l
    union all
    select 8, 'role', key, value - 'if_exists' from jsonb_each(export -> 'roles')
    union all
    select 9, 'subscription',
        concat(s ->> 'handler', ' to ', s ->> 'event', ' for ' || (s ->> 'legal_entity'),
               ' as ' || (s ->> 'subscriber')),
        s - '{handler,event,legal_entity,subscriber,if_exists}'::text[]
    from jsonb_array_elements(export -> 'subscriptions') s
$$;

-- The activations that stay just as they are, because a section says of them what the export does. Such a section
-- needs neither checking nor applying.
create or replace function rowcast._unchanged_activations(config jsonb, before jsonb)
returns table (section_index bigint, activation_id bigint)
language plpgsql stable as $$
declare
    all_events constant jsonb := jsonb_build_object('events', rowcast._table_events());
    changing constant text[] := array(
        select key from jsonb_each(config -> 'entities') where value is distinct from before -> 'entities' -> key);
begin
    return query
    select sections.index, a.id
    from (
        select all_events || value as section, min(ordinality - 1) as index
        from jsonb_array_elements(config -> 'activations') with ordinality
        where jsonb_typeof(value) = 'object' and not value ? 'if_exists'
        group by 1) sections
    join jsonb_array_elements(before -> 'activations') exported on exported = section
    join rowcast._entities e on e.name = section ->> 'entity' and e.name <> all (changing)
    join rowcast._configured_endpoints p on p.name = section ->> 'endpoint'
    join rowcast._activations a
        on (a.entity_id, a.endpoint_id) = (e.id, p.id)
        and section -> 'events' ? a.event
        and a.legal_entity is not distinct from section ->> 'legal_entity';
end $$;

-- Whatever takes long to wait for comes before any lock that the application would notice.
create or replace function rowcast._lock_for_activations(wanted rowcast._activations[], dry_run boolean)
returns void
language plpgsql as $$
begin
    perform from rowcast._endpoints where id in (select endpoint_id from unnest(wanted)) for key share;
    perform rowcast._lock_routing() where wanted <> '{}';
    perform rowcast._lock_table(e.relation, 'share update exclusive', 6)
    from rowcast._entities e
    join pg_class c on c.oid = e.relation
    where not dry_run
        and e.membership is null
        and pg_has_role(c.relowner, 'usage')
        and e.id in (select entity_id from unnest(wanted) where active);
end $$;

-- An error's detail is the path, as a JSON array, of the section that caused it.
create or replace function rowcast._apply_sections(
    caller regrole, config jsonb, before jsonb, prune boolean, dry_run boolean)
returns void
language plpgsql as $$
declare
    path jsonb := '[]'::jsonb;
    item record;
    wanted rowcast._activations;
    unchanged_sections bigint[];
    unchanged bigint[];
    activations rowcast._activations[] := '{}'::rowcast._activations[];
    patterns bigint[] := '{}'::bigint[];
    limits text[] := '{}'::text[];
    scope text;
    subscriptions bigint[] := '{}'::bigint[];
    target bigint;
    remedy text;
begin
    perform rowcast._check_section(config, '{
        "settings": "object", "endpoints": "object", "listeners": "object", "entities": "object",
        "events": "object", "activations": "array", "limits": "array", "roles": "object", "subscriptions": "array"
    }');
    perform rowcast._refuse(
        'the configuration is empty, as after a failed export, so pruning would remove everything',
        'If you mean that, write [settings] in it.')
    where prune and config = '{}';
    for item in
        select part, key, value
        from unnest('{settings,endpoints,listeners,events}'::text[]) part, jsonb_each(config -> part)
        where value is distinct from before -> part -> key
    loop
        path := jsonb_build_array(item.part, item.key);
        case item.part
            when 'settings' then
                perform rowcast._store_setting(caller, item.key, item.value #>> '{}');
            when 'events' then
                perform rowcast._apply_event(
                    caller, item.key, rowcast._merged(before -> 'events' -> item.key, item.value, prune));
            else
                perform rowcast._apply_endpoint(
                    caller, item.key,
                    rowcast._merged(before -> item.part -> item.key, item.value, prune),
                    item.part = 'listeners');
        end case;
    end loop;
    for item in
        select * from jsonb_each(config -> 'entities') where value is distinct from before -> 'entities' -> key
    loop
        path := jsonb_build_array('entities', item.key);
        perform rowcast._apply_definition(caller, item.key, item.value, before -> 'entities' -> item.key, prune);
        perform rowcast._entity_id(coalesce(item.value ->> 'table', item.key));
    end loop;
    select array_agg(section_index), array_agg(activation_id)
    into unchanged_sections, unchanged
    from rowcast._unchanged_activations(config, before);
    for item in
        select *
        from jsonb_array_elements(config -> 'activations') with ordinality
        where ordinality - 1 not in (select unnest(unchanged_sections))
    loop
        path := jsonb_build_array('activations', item.ordinality - 1);
        continue when item.value ? 'if_exists' and rowcast._is_skipped(caller, item.value);
        for wanted in select * from rowcast._wanted_activations(caller, item.value, config -> 'entities') loop
            wanted.id := item.ordinality - 1;
            activations := activations || wanted;
        end loop;
    end loop;
    for item in
        select max(id) as id, event
        from (
            select id, entity_id, endpoint_id, event, legal_entity from unnest(activations)
            union all
            select section_index, entity_id, endpoint_id, event, legal_entity
            from unnest(unchanged_sections, unchanged) kept (section_index, id)
            join rowcast._activations using (id)
            where entity_id in (select entity_id from unnest(activations))) named
        group by entity_id, endpoint_id, event, legal_entity
        having count(*) > 1
    loop
        path := jsonb_build_array('activations', item.id);
        perform rowcast._refuse(
            format('an earlier section activates %s for the same entity, legal entity and endpoint', item.event),
            'Keep one of them.');
    end loop;
    path := '[]';
    perform rowcast._lock_for_activations(activations, dry_run), rowcast._postpone_publishing();
    -- An activation that is going or changing must not stand in the way of an entity's change.
    update rowcast._activations a
    set active = false
    from unnest(activations) w
    where (w.entity_id, w.endpoint_id, w.event) = (a.entity_id, a.endpoint_id, a.event)
        and w.legal_entity is not distinct from a.legal_entity
        and w.active
        and (w.matching, w.matching_before, w.watch) is distinct from (a.matching, a.matching_before, a.watch);
    perform rowcast._prune_activations(activations, unchanged) where prune;
    for item in
        select * from jsonb_each(config -> 'entities') where value is distinct from before -> 'entities' -> key
    loop
        path := jsonb_build_array('entities', item.key);
        target := rowcast._entity_id(coalesce(item.value ->> 'table', item.key));
        perform rowcast._apply_entity(
            caller,
            item.key,
            rowcast._merged(
                (before -> 'entities' -> name) - '{table,versions,version_history}'::text[], item.value, prune))
        from rowcast._entities
        where id = target;
    end loop;
    foreach wanted in array activations loop
        path := jsonb_build_array('activations', wanted.id);
        perform rowcast._apply_activation(caller, wanted);
    end loop;
    -- After the others, since a pattern leaves a table alone that has activations of its own.
    for item in
        select *
        from jsonb_array_elements(config -> 'activations') with ordinality
        where ordinality - 1 not in (select unnest(unchanged_sections))
    loop
        path := jsonb_build_array('activations', item.ordinality - 1);
        continue when not rowcast._is_pattern(item.value ->> 'entity') or rowcast._is_skipped(caller, item.value);
        target := rowcast._apply_pattern(caller, item.value);
        perform rowcast._refuse('an earlier section activates this pattern for the same endpoint', 'Keep one of them.')
        where target = any (patterns);
        patterns := patterns || target;
    end loop;
    for item in select * from jsonb_array_elements(config -> 'limits') with ordinality loop
        path := jsonb_build_array('limits', item.ordinality - 1);
        continue when item.value ? 'if_exists' and rowcast._is_skipped(caller, item.value);
        scope := rowcast._apply_limit(caller, item.value);
        perform rowcast._refuse('an earlier section sets a limit for the same scope and window', 'Keep one of them.')
        where scope = any (limits);
        limits := limits || scope;
    end loop;
    for item in select * from jsonb_each(config -> 'roles') loop
        path := jsonb_build_array('roles', item.key);
        perform rowcast._apply_role(caller, item.key, item.value, prune);
    end loop;
    for item in select * from jsonb_array_elements(config -> 'subscriptions') with ordinality loop
        path := jsonb_build_array('subscriptions', item.ordinality - 1);
        subscriptions := subscriptions || rowcast._apply_subscription(caller, item.value);
    end loop;
    path := '[]';
    if prune then
        perform rowcast._prune_subscriptions(caller, subscriptions) where config ? 'subscriptions';
        perform rowcast._prune_roles(caller, config -> 'roles') where config ? 'roles';
        perform rowcast._prune_patterns(patterns);
        perform rowcast._remove_limit(caller, per, entity, endpoint)
        from rowcast._given_limits
        where rowcast._limit_scope(entity, endpoint, per) <> all (limits);
        perform rowcast._prune_settings(caller, config, before), rowcast._prune_endpoints(caller, config);
        perform rowcast._warn_of_unpruned(config, before);
    end if;
exception when others then
    get stacked diagnostics remedy = pg_exception_hint;
    raise exception using message = sqlerrm, errcode = sqlstate, hint = remedy, detail = path;
end $$;

create or replace function rowcast._apply(caller regrole, config jsonb, prune boolean, dry_run boolean)
returns jsonb
language plpgsql as $$
#variable_conflict use_column
declare
    old_export constant jsonb := rowcast._export();
    old_secrets constant rowcast._passwords[] := array(select p from rowcast._passwords p);
    new_export jsonb;
    changes jsonb;
begin
    if not rowcast._holds(caller, 'activate') then
        perform rowcast._refuse(
            'the whole configuration takes the privileges activate and manage_endpoints',
            'Ask for both.',
            'insufficient_privilege');
    elsif config = old_export then
        return '[]'::jsonb;
    end if;
    begin
        perform rowcast._apply_sections(caller, config, old_export, prune, dry_run);
        perform rowcast._check_combinations();
        new_export := rowcast._export();
        select jsonb_agg(changed order by place, name)
        into changes
        from (
            select
                place,
                case when was.value is null then 'add' when now.value is null then 'remove' else 'change' end as change,
                kind, name, was.value as before, now.value as after
            from rowcast._items(old_export, new_export) was
            full join rowcast._items(new_export, old_export) now using (place, kind, name)
            where was.value is distinct from now.value
            union all
            select 10, 'change', 'password', e.name, null, null
            from (
                select * from rowcast._passwords
                except
                select * from unnest(old_secrets)
            ) p
            join rowcast._endpoints e on e.id = p.endpoint_id
        ) changed;
        if dry_run or changes is null then
            raise sqlstate 'RCDRY';
        end if;
        perform rowcast._audit(caller, 'apply', jsonb_build_object(
            'prune', prune,
            'changes', jsonb_array_length(changes),
            'first_changes', jsonb_path_query_array(changes, '$[0 to 199]')));
        perform rowcast._publish_postponed();
    exception when sqlstate 'RCDRY' then
        null;
    end;
    return coalesce(changes, '[]');
end $$;
