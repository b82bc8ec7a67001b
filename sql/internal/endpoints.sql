-- Without the privilege, a role has only its own endpoints.
-- With `listens` null, a listener will do as well.
create or replace function rowcast._endpoint_id(
    caller regrole,
    endpoint text,
    privilege text default 'manage_endpoints',
    listens boolean default false)
returns bigint
language plpgsql stable as $$
declare
    has_all constant boolean := rowcast._holds(caller, privilege);
    found_id constant bigint := (
        select id
        from rowcast._endpoints
        where name = endpoint
          and not removed
          -- What it set up as a manager may use any host and secret.
          and (has_all or rowcast._acts_as(caller, owner) and (restricted or url = 'sql:'))
    );
begin
    if (select e.listens from rowcast._endpoints e where id = found_id) <> listens then
        perform rowcast._refuse(
            format('%s is %s', endpoint, case
                when listens then 'an endpoint, not a listener'
                else 'a listener, not an endpoint'
            end),
            'Events go to endpoints, and come from listeners.',
            'wrong_object_type');
    elsif found_id is null then
        perform rowcast._refuse(
            -- A URL given by mistake may hold a password.
            case
                when endpoint ~ '[:@]' then 'an endpoint is named here, not given by its URL'
                else format('there is no endpoint %L%s', endpoint, case when not has_all then ' of your own' end)
            end,
            (
                select concat(
                    rowcast._suggestion(endpoint, array_agg(name)),
                    'The endpoints are ' || string_agg(name, ', ' order by name) || '. ')
                from rowcast._endpoints
                where not removed and (has_all or rowcast._acts_as(caller, owner))
            ) || 'Add one with rowcast.add_endpoint or: rowcast endpoint add NAME URL',
            'undefined_object');
    end if;
    return found_id;
end $$;

-- Whoever redirects an endpoint's events gets to read them.
create or replace function rowcast._require_read_of_lanes(caller regrole, target bigint)
returns void
language plpgsql stable as $$
begin
    perform rowcast._require_read(caller, entity_id)
    from (
        select entity_id from rowcast._activations where endpoint_id = target
        union
        select entity_id from rowcast._waiting where endpoint_id = target
        union
        select entity_id
        from rowcast._errors
        where endpoint = (select name from rowcast._endpoints where id = target) and next_attempt_at is not null
    ) lanes;
end $$;

-- The columns that an endpoint's headers and templates name, and that none of its active entities has.
create or replace view rowcast._lacking_columns as
select p.id as endpoint_id, named.name
from rowcast._endpoints p, lateral (
    select regexp_replace(header #>> '{}', '^data\.', '')
    from jsonb_path_query(p.options, 'strict $.headers ? (@.type() == "array")[*]', silent => true) header
    where header #>> '{}' not in ('category', 'event', 'entity', 'legal_entity')
    union
    select match[1]
    from regexp_matches(concat(p.options ->> 'routing_key', p.options ->> 'topic'), '\{data\.([^{}]+)\}', 'g') match
    union
    select match[1]
    from rowcast._body_strings(p.options ->> 'body') string,
         regexp_matches(string, '\{(?:data|before|key|old_key)\.([^{}]+)\}', 'g') match
) named (name)
where exists (select from rowcast._activations where endpoint_id = p.id and active)
  and not exists (
      select
      from rowcast._activations a
      join rowcast._versions v using (entity_id)
      where a.endpoint_id = p.id
        and a.active
        and (v.event = a.event or v.event = '' and v.version = coalesce(a.version, (
            select max(version) from rowcast._versions where entity_id = a.entity_id and not declared)))
        and v.fields @> jsonb_build_array(jsonb_build_object('name', named.name)));

-- An entity that is yet to be activated may have the column, so only a name that nothing has is refused.
create or replace function rowcast._check_columns_in_options(endpoint rowcast._endpoints)
returns void
language plpgsql stable as $$
begin
    perform rowcast._refuse(
        format('endpoint %s names the column %L in its options, and no table or event has it', endpoint.name, name),
        'Correct its headers, routing_key, topic or body.',
        'undefined_column')
    from rowcast._lacking_columns lacking
    where endpoint.options ?| '{headers,routing_key,topic,body}'
      and endpoint_id = endpoint.id
      and not exists (
          select
          from pg_attribute
          join pg_class c on c.oid = attrelid
          where attname = lacking.name and c.oid >= 16384 and relnamespace <> 'rowcast'::regnamespace)
      and not exists (
          select from rowcast._versions where fields @> jsonb_build_array(jsonb_build_object('name', lacking.name)));
end $$;

-- Their activations have no routes yet. Until then another reader sends the changes, and its slot keeps the rest.
create or replace view rowcast._awaiting_endpoints as
select id, name, options ->> 'take_over' as slot
from rowcast._endpoints p
where options ? 'take_over' and not removed and not exists (select from rowcast._take_overs where endpoint_id = p.id);

create or replace function rowcast._switch_lanes(target bigint)
returns void
language plpgsql as $$
begin
    perform rowcast._lock_routing(), rowcast._switch(entity_id)
    from (select distinct entity_id from rowcast._activations where endpoint_id = target and active order by 1) lanes;
end $$;

-- With keep_secrets, a URL that has none of its own and is otherwise unchanged keeps those that are stored.
create or replace function rowcast._put_endpoint(
    caller regrole,
    name text,
    given_url text,
    options jsonb,
    listens boolean,
    keep_secrets boolean default false,
    call text default null)
returns void
language plpgsql as $$
#variable_conflict use_column
declare
    settings constant text[] := array(select name from rowcast._setting_definitions where per_endpoint);
    before constant rowcast._endpoints := (
        select e from rowcast._endpoints e where e.name = _put_endpoint.name and not removed
    );
    is_manager constant boolean := rowcast._holds(caller, 'manage_endpoints');
    is_restricted constant boolean := not is_manager
        or before.restricted is true and not rowcast._holds(before.owner, 'manage_endpoints');
    given jsonb := coalesce(options, '{}');
    parts record;
    dropped text;
    target bigint;
begin
    if (name ~ '^(?!sql\.)[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$') is not true then
        perform rowcast._refuse(
            'the endpoint''s name is wrong',
            'Use at most 63 letters, digits, _, . and -, not starting with sql. The URL comes second.');
    elsif jsonb_typeof(given) <> 'object' or octet_length(given::text) > 65536 then
        perform rowcast._refuse(
            'the options are not a JSON object of at most 64 kB',
            'Write them like {"queue": "orders"}.');
    end if;
    -- The daemon could not be told text that has no UTF-8 form.
    perform convert_to(given_url || given::text, 'UTF8');
    parts := rowcast._split_url(given_url);
    given := jsonb_strip_nulls(jsonb_build_object('address', parts.address)) || given;
    -- As text, because a configuration file could not say null.
    given := given || jsonb_strip_nulls(jsonb_build_object('body', given ->> 'body'));
    perform rowcast._check_options(caller, parts.url, given, listens);
    if keep_secrets and before.url = parts.url then
        select
            coalesce(parts.password, case when not given ? 'secret' then escaped end),
            coalesce(parts.query, query)
        into parts.password, parts.query
        from (select) always
        left join rowcast._passwords on endpoint_id = before.id;
    end if;
    if parts.password is not null and given ? 'secret' then
        perform rowcast._refuse('the endpoint has both a secret and a password', 'Take the password out of the URL.');
    elsif parts.url ~ '^(eventgrid|sb):' and parts.password is null and not given ? 'secret' then
        perform rowcast._refuse('the endpoint needs its access key', 'Name it in the option secret.');
    elsif given ? 'take_over' and not before.options ? 'take_over'
        and exists (select from rowcast._activations where endpoint_id = before.id and active)
        and not exists (select from rowcast._take_overs where endpoint_id = before.id)
    then
        perform rowcast._refuse(
            format('endpoint %s is sending already, and take_over would stop that', name),
            'Leave the option out.');
    -- A removed endpoint's errors pass to the next one of its name.
    elsif not is_manager and exists (
        select from rowcast._endpoints e where e.name = _put_endpoint.name and not rowcast._acts_as(caller, owner))
    then
        perform rowcast._refuse(
            format('the name %s belongs to another role''s endpoint', name),
            'Choose another.',
            'insufficient_privilege');
    end if;
    perform rowcast._endpoint_id(caller, name, listens => listens) where before.id is not null;
    perform rowcast._refuse(
        format('%s is not in the setting allowed_hosts', host),
        'A subscriber''s endpoints reach only those hosts. Ask an administrator to add it.',
        'insufficient_privilege')
    from rowcast._forbidden_host(parts.url) host
    where is_restricted and host is not null;
    insert into rowcast._endpoints (name, url, options, listens, restricted, owner)
    values (
        _put_endpoint.name, parts.url, given - settings, _put_endpoint.listens, is_restricted,
        case when not _put_endpoint.listens then nullif(caller, rowcast._installer()) end)
    on conflict (name) where not removed do update
    set url = excluded.url, options = excluded.options, restricted = excluded.restricted
    returning id into target;
    perform rowcast._inherit_entitlements(target) where before.id is null;
    dropped := (
        select string_agg(key, ', ')
        from (
            select key from jsonb_object_keys(before.options) key where not given ? key
            union all
            select 'the password' from rowcast._passwords
            where endpoint_id = target and escaped is not null and parts.password is null and not given ? 'secret'
        ) left_out (key));
    if dropped is not null and not keep_secrets then
        raise warning '% no longer has these options, which were left out: %', name, dropped
            using hint = 'alter_endpoint changes only what it is given.';
    end if;
    perform rowcast._require_read_of_lanes(caller, target);
    perform rowcast._check_columns_in_options(e) from rowcast._endpoints e where id = target;
    perform rowcast._audit(
        caller, coalesce(call, case when listens then 'add_listener' else 'add_endpoint' end),
        jsonb_build_object('name', name, 'url', parts.url, 'options', given));
    delete from rowcast._passwords where endpoint_id = target;
    insert into rowcast._passwords
    select target, parts.password, parts.query
    where coalesce(parts.password, parts.query) is not null;
    perform rowcast._store_setting(caller, key, value, _put_endpoint.name)
    from jsonb_each_text(given)
    where key = any (settings);
    perform rowcast._switch_lanes(target)
    where (before.options ? 'take_over', before.options @> '{"format": "debezium"}')
        <> (given ? 'take_over', given @> '{"format": "debezium"}');
    perform rowcast._config_changed();
end $$;

-- Adds an endpoint, or replaces its URL and options. Its activations and backlog stay.
create or replace function rowcast._add_endpoint(caller regrole, name text, url text, options jsonb)
returns void
language plpgsql as $$
begin
    perform rowcast._put_endpoint(caller, name, url, options, listens => false);
    perform rowcast._check_combinations(name);
end $$;

-- Changes the URL if one is given, and those options. A null one goes back to its default.
create or replace function rowcast._alter_endpoint(caller regrole, endpoint text, url text, options jsonb)
returns void
language plpgsql as $$
#variable_conflict use_variable
declare
    before constant rowcast._endpoints := (
        select e from rowcast._endpoints e where id = (select rowcast._endpoint_id(caller, endpoint)));
    had_password constant boolean := exists (select from rowcast._passwords where endpoint_id = before.id);
    cleared text[];
begin
    if jsonb_typeof(options) <> 'object' then
        perform rowcast._refuse('the options are not a JSON object', 'Write them like {"queue": "orders"}.');
    end if;
    cleared := array(select key from jsonb_each(options) where value = 'null');
    perform rowcast._put_endpoint(
        caller, endpoint, coalesce(url, before.url), (before.options || coalesce(options, '{}')) - cleared,
        listens => false, keep_secrets => true, call => 'alter_endpoint');
    perform rowcast._store_setting(caller, d.name, null, endpoint)
    from rowcast._setting_definitions d
    where d.name = any (cleared);
    perform rowcast._check_combinations(endpoint);
    -- A password is never carried to another place.
    if had_password and not exists (select from rowcast._passwords where endpoint_id = before.id) then
        raise warning '% no longer has the password that its former URL had', endpoint;
    end if;
end $$;

create or replace function rowcast._set_paused(caller regrole, endpoint text, pause boolean)
returns void
language plpgsql as $$
declare
    target bigint := rowcast._endpoint_id(caller, endpoint, listens => null);
begin
    update rowcast._endpoints set paused = pause where id = target;
    perform rowcast._audit(
        caller, case when pause then 'pause_endpoint' else 'resume_endpoint' end,
        jsonb_build_object('endpoint', endpoint));
    perform rowcast._config_changed();
end $$;

create or replace function rowcast._pause_endpoint(caller regrole, endpoint text)
returns void
language sql
return rowcast._set_paused(caller, endpoint, true);

create or replace function rowcast._resume_endpoint(caller regrole, endpoint text)
returns void
language sql
return rowcast._set_paused(caller, endpoint, false);

-- Why an endpoint may still have events, in the backlog or in WAL that the daemon has not read. Null if it has none.
create or replace function rowcast._unfinished(target bigint)
returns text
language plpgsql stable as $$
begin
    return case
        when exists (select from rowcast._activations where endpoint_id = target and active)
            or exists (select from rowcast._patterns where endpoint_id = target and active)
            then 'has active activations'
        when exists (select from rowcast._backlog where endpoint_id = target)
            or exists (select from rowcast._requests where endpoint_id = target)
            then 'has events in the backlog'
        when exists (
            select
            from rowcast._switches s, rowcast._checkpoint c
            where s.routing -> 'routes' @> jsonb_build_array(jsonb_build_object('endpoint_id', target))
                and not exists (
                    select
                    from rowcast._switches later
                    where later.entity_id = s.entity_id
                        and later.version > s.version
                        and later.version <= c.routing_version
                )
        ) then 'may have events that the daemon has not read yet'
    end;
end $$;

create or replace function rowcast._remove_endpoint(caller regrole, endpoint text, discard boolean, move_to text)
returns void
language plpgsql as $$
declare
    target rowcast._endpoints;
    successor constant rowcast._endpoints := (
        select p
        from rowcast._endpoints p
        where id = (select case when move_to is not null then rowcast._endpoint_id(caller, move_to) end));
    newest_error constant bigint := (select coalesce(max(id), 0) from rowcast._errors);
    withdrawn bigint;
begin
    if (select bool_and(removed) from rowcast._endpoints where name = endpoint) then
        return;
    end if;
    select * into target from rowcast._endpoints where id = (select rowcast._endpoint_id(caller, endpoint)) for update;
    if successor.id = target.id or (successor.id is not null and discard) then
        perform rowcast._refuse('the events can be discarded or moved to another endpoint', 'Choose one.');
    elsif successor.id is null and discard is not true and rowcast._unfinished(target.id) is not null then
        perform rowcast._refuse(
            format('endpoint %s %s', endpoint, rowcast._unfinished(target.id)),
            'Deactivate it and run "rowcast wait"; or give discard => true (--discard) '
            'or move_to => ''other'' (--move-to).',
            'object_in_use');
    elsif successor.id is not null then
        perform rowcast._require_read_of_lanes(caller, target.id), rowcast._require_entitled(caller, target.id, null);
        target.successor := successor.name;
        target.successor_selects := array(
            select distinct entity_id from rowcast._activations where endpoint_id = successor.id and active);
    end if;
    -- The events may be millions, so they go before anything that the application needs is locked.
    perform rowcast._pass_on_backlog(target), rowcast._pass_on_errors(target, 0);
    perform rowcast._lock_routing();
    perform rowcast._pass_on_activations(caller, target, successor) where successor.id is not null;
    for withdrawn in
        update rowcast._activations
        set active = false
        where endpoint_id = target.id and active
        returning entity_id
    loop
        perform rowcast._withdraw(withdrawn);
    end loop;
    perform rowcast._audit(
        caller, 'remove_endpoint', jsonb_build_object('endpoint', endpoint, 'discard', discard, 'move_to', move_to));
    perform rowcast._forget_endpoint(target.id);
    -- Those logged meanwhile. The daemon passes on what reaches the backlog meanwhile.
    perform rowcast._pass_on_errors(target, newest_error);
end $$;

create or replace function rowcast._pass_on_activations(
    caller regrole, source rowcast._endpoints, destination rowcast._endpoints)
returns void
language plpgsql as $$
begin
    update rowcast._endpoints
    set successor = destination.name, successor_selects = successor_selects || source.successor_selects
    where id = source.id or successor = source.name;
    perform rowcast._entitle(caller, destination, entity_id, event, legal_entity)
    from (
        select entity_id, event, legal_entity from rowcast._activations where endpoint_id = source.id
        union
        select entity_id, event, legal_entity from rowcast._entitlements where endpoint_id = source.id) had;
    insert into rowcast._activations (
        entity_id, endpoint_id, event, legal_entity, version, matching, conditions, watch, matching_before,
        conditions_before)
    select entity_id, destination.id, event, legal_entity, version, matching, conditions, watch, matching_before,
           conditions_before
    from rowcast._activations
    where endpoint_id = source.id and active
    on conflict (entity_id, endpoint_id, event, legal_entity) do update
    set (active, version, matching, conditions, watch, matching_before, conditions_before, ended_because) = (
        true, excluded.version, excluded.matching, excluded.conditions, excluded.watch, excluded.matching_before,
        excluded.conditions_before, null)
    where not _activations.active;
    with passed as (
        update rowcast._patterns p
        set endpoint_id = destination.id
        where endpoint_id = source.id
          and active
          and pattern not in (select pattern from rowcast._patterns where endpoint_id = destination.id)
        returning id)
    update rowcast._pattern_lanes
    set endpoint_id = destination.id
    where pattern_id in (select id from passed) and entity_id <> all (source.successor_selects);
    delete from rowcast._pattern_lanes where endpoint_id = source.id;
end $$;

create or replace function rowcast._forget_endpoint(target bigint)
returns void
language plpgsql as $$
begin
    perform rowcast._drop_subscription(id) from rowcast._subscriptions where endpoint_id = target;
    delete from rowcast._activations where endpoint_id = target;
    delete from rowcast._patterns where endpoint_id = target;
    delete from rowcast._limits where endpoint_id = target;
    delete from rowcast._limit_patterns where endpoint_id = target;
    update rowcast._backfills set requested_state = 'cancelled' where endpoint_id = target;
    delete from rowcast._settings where endpoint_id = target;
    delete from rowcast._passwords where endpoint_id = target;
    update rowcast._endpoints set removed = true where id = target;
    perform rowcast._config_changed();
end $$;

create or replace view rowcast._endpoint_states as
select
    e.name, e.listens, coalesce(k.kind, 'subscriptions') as kind, e.url, e.options,
    coalesce(e.owner, rowcast._installer()) as owner,
    case when e.paused then 'paused' when o.fault is not null then 'failing' else 'ready' end as state,
    o.fault as reason,
    case when o.fault is not null then o.changed_at end as failing_since
from rowcast._endpoints e
left join rowcast._kinds k on k.scheme = split_part(e.url, ':', 1)
left join rowcast._endpoint_health o on o.endpoint_id = e.id
where not e.removed;
