-- The entity's events that were asked for, in any letter case, or all of them.
create or replace function rowcast._events(target bigint, given text[])
returns text[]
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
declare
    known constant text[] := case
        when (select business from rowcast._entities where id = target)
            then array(select event from rowcast._business_events where entity_id = target order by event)
        else rowcast._table_events()
    end;
    events constant text[] := array(
        select distinct event
        from unnest(coalesce(given, known)) asked
        left join unnest(known) event on lower(event) = lower(trim(asked)));
begin
    if events = '{}' or not events <@ known then
        perform rowcast._refuse(
            format('%L is not a list of the events of %s',
                   given, coalesce((select name from rowcast._entities where id = target), 'a table')),
            format('The events are %s.', array_to_string(known, ', ')),
            'undefined_object');
    end if;
    return events;
end $$;

-- Splits an event's full name. With `or_entity`, an entity's name stands for all of its events.
create or replace function rowcast._find_events(name text, or_entity boolean, out entity_id bigint, out events text[])
language plpgsql as $$
declare
    subject constant text := substring(name from '^(.+)\.[^.]+$');
begin
    if subject is not null
        and (split_part(name, '.', -1) = any (rowcast._table_events())
             or exists (select from rowcast._entities e where e.name = subject and business))
    then
        entity_id := rowcast._entity_id(subject);
        events := rowcast._events(entity_id, array[split_part(name, '.', -1)]);
    elsif or_entity then
        entity_id := rowcast._entity_id(name);
        events := rowcast._events(entity_id, null);
    else
        perform rowcast._refuse(
            format('there is no event %L', name),
            'rowcast.catalog lists them.',
            'undefined_object');
    end if;
end $$;

create or replace function rowcast._check_fan_out(target bigint, destination bigint, events text[])
returns void
language plpgsql as $$
declare
    most constant numeric := rowcast._setting('endpoints_per_event', destination);
begin
    perform rowcast._refuse(
        format('%s.%s would go to %s endpoints, and endpoints_per_event is %s',
               (select name from rowcast._entities where id = target), a.event, count(distinct peer.endpoint_id), most),
        'Bind several queues to one endpoint''s exchange, or raise the setting.',
        'program_limit_exceeded')
    from (
        select distinct event, legal_entity
        from rowcast._activations
        where entity_id = target and active and event = any (events)
    ) a
    join rowcast._activations peer
        on peer.entity_id = target
        and peer.active
        and peer.event = a.event
        and (peer.legal_entity is null or peer.legal_entity = a.legal_entity)
    -- Each subscriber's are counted apart, or one could use up everybody's.
    join rowcast._endpoints p on p.id = peer.endpoint_id
    join rowcast._endpoints own on own.id = destination
    where case when p.restricted then p.owner end is not distinct from case when own.restricted then own.owner end
    group by a.event, a.legal_entity
    having count(distinct peer.endpoint_id) > most;
end $$;

create or replace function rowcast._save_activation(
    caller regrole,
    target bigint,
    destination bigint,
    events text[],
    legal_entity text,
    matching jsonb default null,
    matching_before jsonb default null,
    watch text[] default null,
    pin integer default null)
returns void
language plpgsql as $$
#variable_conflict use_column
declare
    endpoint rowcast._endpoints;
    entity rowcast._entities;
begin
    perform rowcast._require_events(caller, target, events, legal_entity), rowcast._require_slot();
    -- Before the routing's lock, as in remove_endpoint.
    select * into endpoint from rowcast._endpoints where id = destination and not removed for key share;
    if not found then
        perform rowcast._refuse('the endpoint has just been removed', 'Add it again.', 'undefined_object');
    end if;
    perform rowcast._lock_routing();
    -- What happened to the table while nothing was active is no gap.
    if not rowcast._is_active(target) then
        update rowcast._entities
        set membership = null
        where id = target and membership is not null and not exists (
            select from rowcast._memberships where oid = membership);
        perform rowcast._switch(target) where exists (select from rowcast._table_states where entity_id = target);
    end if;
    select * into entity from rowcast._entities where id = target;
    perform rowcast._refuse(
        format('%s selects a table''s updates, and these events include none', name), format('Leave %s out.', name))
    from (values ('watch', cardinality(watch) > 0), ('matching_before', matching_before is not null)) f (name, is_given)
    where is_given and ('updated' <> all (events) or entity.business);
    perform rowcast._require_column(entity.relation, name) from unnest(watch) name;
    perform rowcast._legal_entity_test(entity, legal_entity, is_given => true) where legal_entity is not null;
    perform rowcast._keep_version(entity) where pin is not null;
    perform rowcast._refuse(
        format('%s.%s has no version v%s', entity.name, event, pin),
        'rowcast.catalog lists its versions.',
        'undefined_object')
    from unnest(events) wanted (event)
    where pin is not null
      and not exists (
          select
          from rowcast._versions v
          where (v.entity_id, v.version) = (target, pin) and v.event in ('', wanted.event));
    perform rowcast._refuse(
        format('v%s of %s.%s has no field %I, so matching could select nothing', pin, entity.name, v.event, name),
        'Pin another version, or filter by another field.')
    from rowcast._versions v, jsonb_path_query(_save_activation.matching, 'lax $.keyvalue().key') key,
         lateral (select key #>> '{}') filtered (name)
    where (v.entity_id, v.version) = (target, pin)
      and v.event = any (events)
      and not v.fields @> jsonb_build_array(jsonb_build_object('name', name));
    perform rowcast._entitle(caller, endpoint, target, word, legal_entity) from unnest(events) word;
    insert into rowcast._activations (
        entity_id, endpoint_id, event, legal_entity, version, matching, conditions, watch, matching_before,
        conditions_before)
    select target, destination, event, _save_activation.legal_entity, pin, _save_activation.matching,
           rowcast._conditions(entity, event, _save_activation.matching),
           case when event = 'updated' then array(select unnest(_save_activation.watch)) else '{}' end,
           before, rowcast._conditions(entity, event, before)
    from unnest(events) event
    cross join lateral (select case when event = 'updated' then _save_activation.matching_before end) given (before)
    on conflict (entity_id, endpoint_id, event, legal_entity) do update
    set (active, version, matching, conditions, watch, matching_before, conditions_before, ended_because) = (
        true, excluded.version, excluded.matching, excluded.conditions, excluded.watch, excluded.matching_before,
        excluded.conditions_before, null);
    perform rowcast._check_fan_out(target, destination, events), rowcast._check_columns_in_options(endpoint);
    perform rowcast._publish(caller, target);
    perform rowcast._follow_limit_patterns(array[target]);
    delete from rowcast._stale_lanes where (entity_id, endpoint_id) = (target, destination);
    delete from rowcast._pattern_lanes where (entity_id, endpoint_id) = (target, destination);
end $$;

-- Calling it again for the same event, legal entity and endpoint replaces the filters and the version. Leaving one
-- out would send more than before, so it is cleared only by an empty value.
create or replace function rowcast._activate(
    caller regrole,
    entity text,
    endpoint text,
    events text[],
    legal_entity text,
    matching jsonb,
    watch text[],
    version text,
    matching_before jsonb,
    excluding text[] default null)
returns void
language plpgsql as $$
#variable_conflict use_variable
declare
    target constant bigint := case when not rowcast._is_pattern(entity) then rowcast._entity_id(entity) end;
    destination constant bigint := rowcast._endpoint_id(caller, endpoint, 'activate');
    wanted constant text[] := rowcast._events(target, events);
begin
    perform rowcast._refuse(
        format('%s is activated for %s with %s %s, which this would drop', entity, endpoint, name, had),
        format('Give %s again, or clear it with %L.', name, empty))
    from rowcast._activations a, lateral (values
        ('matching', a.matching::text, matching is null, '{}'),
        ('matching_before', a.matching_before::text, matching_before is null, '{}'),
        ('watch', nullif(a.watch, '{}')::text, watch is null, '{}'),
        ('version', 'v' || a.version, version is null, '')) parts (name, had, is_left_out, empty)
    where (a.entity_id, a.endpoint_id) = (target, destination)
      and a.event = any (wanted)
      and a.legal_entity is not distinct from legal_entity
      and had is not null
      and is_left_out;
    if target is null then
        perform rowcast._refuse('each table of a pattern has versions of its own', 'Activate that table by its name.')
        where version <> '';
        perform rowcast._activate_pattern(caller, (
            null, entity, destination, null, true, excluding, wanted, legal_entity, matching, matching_before, watch));
    else
        perform rowcast._refuse('excluding is for a pattern, such as sales.*', 'Leave it out.') where excluding <> '{}';
        perform rowcast._save_activation(
            caller, target, destination, wanted, legal_entity, nullif(matching, '{}'), nullif(matching_before, '{}'),
            watch, rowcast._version_number(nullif(version, '')));
    end if;
    perform rowcast._audit(caller, 'activate', jsonb_build_object(
        'entity', entity, 'endpoint', endpoint, 'events', events, 'legal_entity', legal_entity,
        'matching', matching::text, 'matching_before', matching_before::text, 'watch', watch, 'version', version,
        'excluding', excluding));
end $$;

-- Without events or legal_entity, all of the entity's activations to the endpoint; but with `exactly`,
-- no legal_entity means only those for all legal entities.
create or replace function rowcast._chosen_activations(
    caller regrole,
    entity text,
    endpoint text,
    events text[],
    legal_entity text,
    exactly boolean)
returns bigint[]
language plpgsql as $$
#variable_conflict use_variable
declare
    target constant bigint := rowcast._entity_id(entity);
    destination constant bigint := rowcast._endpoint_id(caller, endpoint, 'activate');
    wanted constant text[] := rowcast._events(target, events);
begin
    return array(
        select id
        from rowcast._activations a
        where entity_id = target
          and endpoint_id = destination
          and event = any (wanted)
          and (legal_entity is null and not exactly or a.legal_entity is not distinct from legal_entity));
end $$;

-- These two return how many activations matched.
create or replace function rowcast._deactivate(
    caller regrole, entity text, endpoint text, events text[], legal_entity text, exactly boolean)
returns bigint
language plpgsql as $$
declare
    target bigint;
    chosen bigint[];
begin
    if rowcast._is_pattern(entity) then
        return rowcast._deactivate_pattern(caller, entity, endpoint, events, legal_entity, exactly, removes => false);
    end if;
    target := rowcast._entity_id(entity);
    -- First, so that switching the audit off is its last event.
    perform rowcast._audit(caller, 'deactivate', jsonb_build_object(
        'entity', entity, 'endpoint', endpoint, 'events', events, 'legal_entity', legal_entity));
    perform rowcast._lock_routing();
    chosen := rowcast._chosen_activations(caller, entity, endpoint, events, legal_entity, exactly);
    update rowcast._activations
    set active = false, ended_because = null
    where id = any (chosen);
    if not found then
        raise warning 'no activation of % to % matches, so nothing changed', entity, endpoint;
    end if;
    delete from rowcast._pattern_lanes
    where (entity_id, endpoint_id) in (select entity_id, endpoint_id from rowcast._activations where id = any (chosen));
    perform rowcast._withdraw(target);
    return cardinality(chosen);
end $$;

create or replace function rowcast._remove_activation(
    caller regrole, entity text, endpoint text, events text[], legal_entity text, exactly boolean)
returns bigint
language plpgsql as $$
begin
    if rowcast._is_pattern(entity) then
        return rowcast._deactivate_pattern(caller, entity, endpoint, events, legal_entity, exactly, removes => true);
    end if;
    return rowcast._remove_own_activation(caller, entity, endpoint, events, legal_entity, exactly);
end $$;

create or replace function rowcast._remove_own_activation(
    caller regrole, entity text, endpoint text, events text[], legal_entity text, exactly boolean)
returns bigint
language plpgsql as $$
#variable_conflict use_variable
declare
    target constant bigint := rowcast._entity_id(entity);
    wanted constant text[] := rowcast._events(target, events);
    destination constant bigint := rowcast._endpoint_id(caller, endpoint, 'activate');
    chosen bigint[] := rowcast._chosen_activations(caller, entity, endpoint, events, legal_entity, exactly);
    staying constant rowcast._activations[] := array(
        select a
        from rowcast._activations a
        where (entity_id, endpoint_id) = (target, destination) and id <> all (chosen));
    lane record;
    matched bigint;
begin
    perform rowcast._audit(caller, 'remove_activation', jsonb_build_object(
        'entity', entity, 'endpoint', endpoint, 'events', events, 'legal_entity', legal_entity));
    -- The errors may be millions, so they go before the application's table is locked.
    for lane in
        with gone as (
            delete from rowcast._errors e
            where e.entity_id = target
              and e.endpoint = endpoint
              and (events is null or split_part(e.event, '.', -1) = any (wanted))
              and (legal_entity is null or e.legal_entity = legal_entity)
              and (staying = '{}' or not exists (
                  select
                  from unnest(staying) a
                  where split_part(e.event, '.', -1) in (a.event, 'read', 'backfilled')
                    and (a.legal_entity is null or a.legal_entity = e.legal_entity)))
            returning e.resent_from, e.control_number)
        select coalesce(resent_from, endpoint) as name, range_agg(rowcast._only_number(control_number)) as numbers
        from gone
        -- Millions of numbers are slow to join into ranges.
        where exists (select from rowcast._trace)
        group by resent_from
    loop
        perform rowcast._note_fate(id, target, lane.numbers, 'discarded')
        from rowcast._endpoints
        where name = lane.name;
    end loop;
    matched := rowcast._deactivate(caller, entity, endpoint, events, legal_entity, exactly);
    chosen := rowcast._chosen_activations(caller, entity, endpoint, events, legal_entity, exactly);
    delete from rowcast._activations where id = any (chosen);
    -- Or a pattern would bring it back.
    perform rowcast._exclude_from_patterns(m.name, destination)
    from rowcast._matched_names m
    where m.relation = (select relation from rowcast._entities where id = target) and staying = '{}' and matched > 0;
    perform rowcast._wake_daemon();
    return matched;
end $$;
