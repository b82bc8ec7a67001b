-- The sections of a configuration that are about roles and their subscriptions. Each takes the rights of its own calls.

create or replace view rowcast._role_sections as
select r.rolname as name, json_build_object(
    'privileges', array(select privilege from rowcast._grants where role = r.oid order by 1),
    'assignments', array(
        select json_build_object(
            'event', e.name || '.' || s.event,
            'legal_entities', case
                when every(legal_entity is not null) then array_agg(legal_entity order by legal_entity) end)
        from rowcast._assignments s
        join rowcast._entities e on e.id = s.entity_id
        where role = r.oid and (e.business or e.relation is not null)
        group by e.name, s.event
        order by e.name, s.event),
    'if_exists', true) as section
from pg_roles r
where oid in (select role from rowcast._grants union select role from rowcast._assignments);

create or replace view rowcast._subscription_sections as
select s.id, s.entity_id, e.name || '.' || s.event as event, s.handler, s.legal_entity, s.phase,
       case when s.phase < 100 then s.on_error end as on_error,
       pg_get_userbyid(p.owner) as subscriber
from rowcast._subscriptions s
join rowcast._entities e on e.id = s.entity_id
join rowcast._endpoints p on p.id = s.endpoint_id
where s.ended_at_version is null;

-- Only those that differ make a call, so that a file which agrees takes no further privilege.
create or replace function rowcast._apply_role(caller regrole, name text, section jsonb, prune boolean)
returns void
language plpgsql as $$
declare
    grantee regrole;
    given record;
    named text[] := '{}'::text[];
begin
    perform rowcast._check_section(section, '{"privileges": "array", "assignments": "array", "if_exists": "boolean"}');
    perform rowcast._check_section(value, '{"event": "string", "legal_entities": "array"}', '{event}')
    from jsonb_array_elements(section -> 'assignments');
    if section -> 'if_exists' = 'true' and not exists (
        select from pg_roles where rolname in (name, lower(name)) and oid <> rowcast._installer())
    then
        raise warning 'a section with if_exists is skipped: there is no role %, or it is the installer', name;
        return;
    end if;
    grantee := rowcast._role(name);
    for given in
        select privilege, wanted is not null as is_wanted
        from (select rowcast._privilege(jsonb_array_elements_text(section -> 'privileges')), true) w (privilege, wanted)
        full join (select privilege, role from rowcast._grants where role = grantee) held using (privilege)
        where held.role is null or wanted is null and prune
    loop
        perform rowcast._authorize(caller, 'grant_privilege');
        perform case when given.is_wanted then rowcast._grant_privilege(caller, name, given.privilege)
                     else rowcast._revoke_privilege(caller, name, given.privilege) end;
    end loop;
    for given in
        select e.name || '.' || word as event, a.legal_entities, array(
            select legal_entity
            from rowcast._assignments s
            where (s.role, s.entity_id, s.event) = (grantee, e.id, word)) as assigned
        from jsonb_to_recordset(section -> 'assignments') a (event text, legal_entities text[])
        cross join rowcast._find_events(a.event, or_entity => true) chosen
        cross join unnest(chosen.events) word
        cross join rowcast._entity(chosen.entity_id) e
    loop
        named := named || given.event;
        continue when given.assigned @> given.legal_entities and given.assigned <@ given.legal_entities
            and given.assigned <> '{}'
            or given.assigned = '{null}' and given.legal_entities is null;
        perform rowcast._authorize(caller, 'assign_event');
        perform rowcast._assign_event(caller, given.event, name, given.legal_entities);
    end loop;
    perform rowcast._authorize(caller, 'unassign_event'), rowcast._unassign_event(caller, event, _apply_role.name)
    from (
        select distinct e.name || '.' || s.event
        from rowcast._assignments s
        join rowcast._entities e on e.id = s.entity_id
        where s.role = grantee and prune) spare (event)
    where event <> all (named);
end $$;

-- Returns the subscription's id, unless the section is skipped.
create or replace function rowcast._apply_subscription(caller regrole, section jsonb)
returns bigint
language plpgsql as $$
declare
    given record;
    subscriber regrole;
    present rowcast._subscriptions;
begin
    perform rowcast._check_section(section, '{
        "event": "string", "handler": "string", "phase": "number", "on_error": "string", "legal_entity": "string",
        "subscriber": "string", "if_exists": "boolean"
    }', '{event,handler}');
    select *
    into given
    from jsonb_to_record('{"phase": 100, "on_error": "rollback"}' || section) s (
        event text, handler text, phase integer, on_error text, legal_entity text, subscriber text);
    subscriber := case when coalesce(given.subscriber = pg_get_userbyid(rowcast._installer()), true)
                       then rowcast._installer() else rowcast._role(given.subscriber) end;
    select *
    into present
    from rowcast._named_subscriptions(caller, given.event, given.handler) s
    where rowcast._subscriber(s) = subscriber and s.legal_entity is not distinct from given.legal_entity;
    if present.phase = given.phase and (given.phase >= 100 or present.on_error = lower(given.on_error)) then
        return present.id;
    elsif not rowcast._acts_as(caller, subscriber) then
        perform rowcast._refuse(
            format('role %s cannot subscribe for role %s', caller, subscriber),
            'Name a subscriber whose rights you have.',
            'insufficient_privilege');
    end if;
    perform rowcast._authorize(subscriber, 'subscribe');
    return rowcast._subscribe(subscriber, given.event, given.handler, given.phase, given.on_error, given.legal_entity);
exception when undefined_table or undefined_object or undefined_function then
    if section -> 'if_exists' is distinct from 'true' then
        raise;
    end if;
    raise warning 'a section with if_exists is skipped: %', sqlerrm;
    return null;
end $$;

create or replace function rowcast._prune_roles(caller regrole, roles jsonb)
returns void
language plpgsql as $$
begin
    perform rowcast._apply_role(caller, name, '{}', prune => true)
    from rowcast._role_sections
    where not exists (select from jsonb_object_keys(roles) named where name in (named, lower(named)));
end $$;

create or replace function rowcast._prune_subscriptions(caller regrole, kept bigint[])
returns void
language plpgsql as $$
declare
    spare record;
begin
    for spare in select * from rowcast._subscription_sections where id <> all (array_remove(kept, null)) loop
        perform rowcast._cancel_subscription(s), rowcast._withdraw(s.entity_id), rowcast._config_changed()
        from rowcast._subscriptions s
        where id = spare.id;
        perform rowcast._audit(
            caller, 'unsubscribe', jsonb_build_object('event', spare.event, 'handler', spare.handler));
    end loop;
end $$;
