-- Functions that subscribe to events.

create or replace function rowcast._subscriber_endpoint(subscriber regrole)
returns bigint
language plpgsql as $$
declare
    target bigint := (
        select id
        from rowcast._endpoints
        where url = 'sql:' and coalesce(owner, rowcast._installer()) = subscriber and not removed);
begin
    if target is null then
        insert into rowcast._endpoints (name, url, options, owner)
        values ('sql.' || pg_get_userbyid(subscriber), 'sql:', '{}', nullif(subscriber, rowcast._installer()))
        returning id into target;
        perform rowcast._inherit_entitlements(target), rowcast._config_changed();
    end if;
    return target;
end $$;

-- The parts of a handler's name, which may be given with its argument list.
create or replace function rowcast._handler_name(given text)
returns text[]
language sql immutable
return parse_ident(regexp_replace(given, '\s*\(\s*jsonb\s*\)\s*$', ''));

create or replace function rowcast._find_handler(caller regrole, given text)
returns text
language plpgsql stable as $$
declare
    parts constant text[] := rowcast._handler_name(given);
    matches constant text[] := array(
        select format('%s.%I', pronamespace::regnamespace, proname)
        from pg_proc p
        join pg_namespace n on n.oid = pronamespace
        where proname = parts[cardinality(parts)]
          and (cardinality(parts) = 1 or n.nspname = parts[1])
          and n.nspname !~ '^(pg_|rowcast)'
          and proargtypes[0] = 'jsonb'::regtype
          and pronargs = 1
          and prorettype = 'text'::regtype
          and prokind = 'f'
          and not proretset
          and has_function_privilege(caller, p.oid, 'execute')
          and has_schema_privilege(caller, n.oid, 'usage'));
begin
    if cardinality(matches) <> 1 then
        perform rowcast._refuse(
            format('%L is not one function (jsonb) returning text that you may call', given),
            'Write schema.function. It takes the event, and returns success, warning or error.',
            'undefined_function');
    end if;
    return matches[1];
end $$;

create or replace function rowcast._subscriber(subscription rowcast._subscriptions)
returns regrole
language sql stable
return (select coalesce(owner, rowcast._installer()) from rowcast._endpoints where id = (subscription).endpoint_id);

create or replace function rowcast._generate_handler(subscription rowcast._subscriptions)
returns void
language plpgsql as $$
begin
    perform rowcast._generate_definer(
        format('subscription_%s(jsonb, runs_as name)', subscription.id),
        'text',
        'set search_path = "$user", public, pg_temp',
        format('return %s($1);', subscription.handler),
        oid)
    from pg_roles
    where oid = rowcast._subscriber(subscription);
end $$;

-- It still handles what was committed before. Its entity's routing must be switched afterwards.
create or replace function rowcast._end_subscription(target bigint)
returns void
language plpgsql as $$
declare
    ended rowcast._subscriptions;
begin
    perform rowcast._lock_routing();
    update rowcast._subscriptions
    set ended_at_version = (select routing_version from rowcast._installation)
    where id = target and ended_at_version is null
    returning * into ended;
    if ended.phase < 100 then
        perform rowcast._drop_subscription(target);
    end if;
    update rowcast._activations a
    set active = false
    where (entity_id, endpoint_id, event) = (ended.entity_id, ended.endpoint_id, ended.event)
      and not exists (
          select from rowcast._subscriptions s
          where (s.entity_id, s.endpoint_id, s.event) = (a.entity_id, a.endpoint_id, a.event)
            and s.legal_entity is not distinct from a.legal_entity
            and s.phase >= 100
            and s.ended_at_version is null);
end $$;

-- Also for the events that it has yet to handle.
create or replace function rowcast._drop_subscription(target bigint)
returns void
language plpgsql as $$
declare
    gone rowcast._subscriptions;
begin
    perform rowcast._end_subscription(id) from rowcast._subscriptions where id = target and ended_at_version is null;
    delete from rowcast._subscriptions
    where id = target
    returning * into gone;
    if found then
        execute format('drop function if exists rowcast_handlers.subscription_%s', target);
        perform rowcast._compile(gone.entity_id, gone.event) where gone.phase < 100;
    end if;
end $$;

create or replace function rowcast._sweep_subscriptions()
returns void
language plpgsql as $$
begin
    perform rowcast._drop_subscription(s.id)
    from rowcast._subscriptions s
    join rowcast._endpoints p on p.id = s.endpoint_id
    where s.ended_at_version < (select routing_version from rowcast._checkpoint)
      and not exists (select from rowcast._waiting w where (w.endpoint_id, w.entity_id) = (p.id, s.entity_id))
      and not exists (
          select
          from rowcast._errors r
          where (r.endpoint, r.entity_id) = (p.name, s.entity_id) and next_attempt_at is not null);
end $$;

-- Returns the subscription's id.
create or replace function rowcast._subscribe(
    caller regrole, event text, handler text, phase integer, on_error text, legal_entity text)
returns bigint
language plpgsql as $$
#variable_conflict use_column
declare
    found_event constant record := rowcast._find_events(event, or_entity => false);
    subscription rowcast._subscriptions;
begin
    perform rowcast._require_events(caller, found_event.entity_id, found_event.events, legal_entity);
    if (phase >= 0 and lower(on_error) in ('rollback', 'skip')) is not true then
        perform rowcast._refuse('the phase or on_error is wrong', 'Give a phase of 0 or more, and rollback or skip.');
    elsif phase < 100 and (
        event like 'rowcast.audit.%'
        or not (select business from rowcast._entities where id = found_event.entity_id)
    ) then
        perform rowcast._refuse(
            format('%s is not raised by an application, so it has no phase below 100', event),
            'Give a phase of 100 or more.');
    elsif phase < 100 and not rowcast._may_subscribe_early(caller, found_event.entity_id, found_event.events[1]) then
        perform rowcast._refuse(
            'a phase below 100 runs in other roles'' sessions, so it takes the privilege activate and owning the event',
            'Give a phase of 100 or more.',
            'insufficient_privilege');
    end if;
    insert into rowcast._subscriptions (entity_id, event, legal_entity, handler, phase, on_error, endpoint_id)
    values (
        found_event.entity_id,
        found_event.events[1],
        _subscribe.legal_entity,
        rowcast._find_handler(caller, _subscribe.handler),
        _subscribe.phase,
        lower(_subscribe.on_error),
        rowcast._subscriber_endpoint(caller))
    on conflict (entity_id, event, endpoint_id, handler, legal_entity) where ended_at_version is null do update
    set phase = excluded.phase, on_error = excluded.on_error
    where (_subscriptions.phase < 100) = (excluded.phase < 100)
    returning * into subscription;
    if not found then
        perform rowcast._refuse(
            'across phase 100, events on their way would be handled twice or never',
            'Run "rowcast wait", unsubscribe, and subscribe again.',
            'object_in_use');
    end if;
    perform rowcast._generate_handler(subscription), rowcast._compile(subscription.entity_id, subscription.event);
    if phase >= 100 then
        perform rowcast._save_activation(
            caller, subscription.entity_id, subscription.endpoint_id, found_event.events, legal_entity);
    end if;
    perform rowcast._audit(
        caller,
        'subscribe',
        jsonb_build_object('event', event, 'handler', handler, 'phase', phase, 'legal_entity', legal_entity));
    return subscription.id;
end $$;

-- Those of the subscriptions with this event and function that the caller may change.
create or replace function rowcast._named_subscriptions(caller regrole, event text, handler text)
returns setof rowcast._subscriptions
language plpgsql as $$
#variable_conflict use_variable
declare
    found_event constant record := rowcast._find_events(event, or_entity => false);
    parts constant text[] := rowcast._handler_name(handler);
begin
    return query
    select s.*
    from rowcast._subscriptions s
    join rowcast._endpoints p on p.id = s.endpoint_id
    where (s.entity_id, s.event) = (found_event.entity_id, found_event.events[1])
      and s.ended_at_version is null
      and (parse_ident(s.handler))[3 - cardinality(parts):] = parts
      and (rowcast._holds(caller, 'activate') or rowcast._acts_as(caller, p.owner));
end $$;

-- One that was paused does not handle what waits for it.
create or replace function rowcast._cancel_subscription(subscription rowcast._subscriptions)
returns void
language sql
return case when (subscription).paused then rowcast._drop_subscription((subscription).id)
            else rowcast._end_subscription((subscription).id) end;

create or replace function rowcast._unsubscribe(caller regrole, event text, handler text)
returns void
language plpgsql as $$
#variable_conflict use_variable
begin
    perform rowcast._cancel_subscription(s) from rowcast._named_subscriptions(caller, event, handler) s;
    if not found then
        raise warning 'no subscription of % to % matches, so nothing changed', handler, event;
    end if;
    perform rowcast._withdraw(entity_id) from rowcast._find_events(event, or_entity => false);
    perform rowcast._config_changed();
    perform rowcast._audit(caller, 'unsubscribe', jsonb_build_object('event', event, 'handler', handler));
end $$;

-- A role's subscriptions to one entity share a lane, and so wait together.
create or replace view rowcast._paused_lanes as
select distinct endpoint_id, entity_id from rowcast._subscriptions where paused;

create or replace function rowcast._set_subscription_paused(caller regrole, event text, handler text, pause boolean)
returns void
language plpgsql as $$
#variable_conflict use_variable
declare
    named constant rowcast._subscriptions[] := array(
        select s from rowcast._named_subscriptions(caller, event, handler) s);
begin
    if named = '{}' then
        perform rowcast._refuse(
            format('there is no subscription of %s to %s that you may change', handler, event),
            'rowcast.subscriptions lists them.',
            'undefined_object');
    elsif pause and exists (select from unnest(named) where phase < 100) then
        perform rowcast._refuse(
            'below phase 100 a function runs in the raising transaction, so its events cannot wait',
            'Unsubscribe it instead.');
    end if;
    update rowcast._subscriptions set paused = pause where id in (select id from unnest(named));
    perform rowcast._audit(
        caller, case when pause then 'pause_subscription' else 'resume_subscription' end,
        jsonb_build_object('event', event, 'handler', handler));
    perform rowcast._config_changed();
end $$;

create or replace function rowcast._pause_subscription(caller regrole, event text, handler text)
returns void
language sql
return rowcast._set_subscription_paused(caller, event, handler, true);

create or replace function rowcast._resume_subscription(caller regrole, event text, handler text)
returns void
language sql
return rowcast._set_subscription_paused(caller, event, handler, false);
