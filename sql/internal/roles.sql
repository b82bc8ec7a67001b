-- Granting privileges and assigning events.

create or replace function rowcast._role(name text)
returns regrole
language plpgsql stable as $$
declare
    role constant regrole := (
        select oid from pg_roles where rolname in (name, lower(name)) order by rolname = name desc limit 1);
begin
    if role is null then
        perform rowcast._refuse(
            format('there is no role %L', name), 'Create it with CREATE ROLE first.', 'undefined_object');
    elsif role = rowcast._installer() then
        perform rowcast._refuse(
            format('%s installed rowcast, and may always do everything', role), 'Name another role.');
    end if;
    return role;
end $$;

create or replace function rowcast._privilege(given text)
returns text
language plpgsql stable as $$
begin
    if not exists (select from rowcast._privileges where privilege = lower(given)) then
        perform rowcast._refuse(
            format('there is no privilege %L', given),
            format('The privileges are %s.', (select string_agg(privilege, ', ') from rowcast._privileges)));
    end if;
    return lower(given);
end $$;

create or replace function rowcast._grant_privilege(caller regrole, role text, privilege text)
returns void
language plpgsql as $$
declare
    grantee constant regrole := rowcast._role(role);
begin
    insert into rowcast._grants values (grantee, rowcast._privilege(privilege)) on conflict do nothing;
    perform rowcast._apply_grants(grantee);
    perform rowcast._audit(caller, 'grant_privilege', jsonb_build_object('role', role, 'privilege', privilege));
end $$;

create or replace function rowcast._revoke_privilege(caller regrole, role text, privilege text)
returns void
language plpgsql as $$
declare
    grantee constant regrole := rowcast._role(role);
    name constant text := rowcast._privilege(privilege);
begin
    delete from rowcast._grants g where (g.role, g.privilege) = (grantee, name);
    perform rowcast._apply_grants(grantee), rowcast._enforce_rights();
    perform rowcast._audit(caller, 'revoke_privilege', jsonb_build_object('role', role, 'privilege', privilege));
end $$;

-- `event` is an event's name, or an entity's for all of its events. It replaces the role's earlier assignment.
create or replace function rowcast._assign_event(caller regrole, event text, role text, legal_entities text[])
returns void
language plpgsql as $$
declare
    chosen constant record := rowcast._find_events(event, or_entity => true);
    grantee constant regrole := rowcast._role(role);
begin
    if legal_entities = '{}' or array_position(legal_entities, null) is not null then
        perform rowcast._refuse(
            'the list of legal entities is empty or holds a null', 'Name some, or leave it out for all.');
    end if;
    delete from rowcast._assignments s
    where (s.entity_id, s.role) = (chosen.entity_id, grantee) and s.event = any (chosen.events);
    insert into rowcast._assignments (role, entity_id, event, legal_entity)
    select distinct grantee, chosen.entity_id, word, company
    from unnest(chosen.events) word, unnest(coalesce(legal_entities, '{null}')) company;
    perform rowcast._enforce_rights();
    perform rowcast._audit(
        caller, 'assign_event', jsonb_build_object('event', event, 'role', role, 'legal_entities', legal_entities));
end $$;

-- assign_event takes these too, since a script may grant the rights afterwards.
create or replace function rowcast._check_assignment(event text, role text)
returns void
language plpgsql as $$
declare
    grantee constant regrole := rowcast._role(role);
begin
    if not rowcast._holds(grantee, 'subscribe') then
        perform rowcast._refuse(
            format('role %s lacks the privilege subscribe, and so could activate nothing', grantee), 'Grant it first.');
    end if;
    perform rowcast._require_read(grantee, (rowcast._find_events(event, or_entity => true)).entity_id);
end $$;

create or replace function rowcast._unassign_event(caller regrole, event text, role text)
returns void
language plpgsql as $$
declare
    chosen constant record := rowcast._find_events(event, or_entity => true);
    grantee constant regrole := rowcast._role(role);
begin
    delete from rowcast._assignments s
    where (s.entity_id, s.role) = (chosen.entity_id, grantee) and s.event = any (chosen.events);
    perform rowcast._enforce_rights();
    perform rowcast._audit(caller, 'unassign_event', jsonb_build_object('event', event, 'role', role));
end $$;

create or replace function rowcast._define_audit_events()
returns void
language plpgsql as $$
declare
    fields constant jsonb := '{
        "role": {"type": "text", "description": "The role that made the call"},
        "login": {"type": "text", "description": "The role that the session logged in as"},
        "arguments": {"type": "jsonb", "description": "Its arguments, without secrets"}}'::jsonb;
begin
    perform rowcast._store_event(
        'rowcast.audit.' || name, fields, format('Someone called rowcast.%s', name), 1, false, null)
    from rowcast._api
    where access = 'call'
      and name <> 'create_slot'
      and (name = 'take_over' or name in (select proname from pg_proc where pronamespace = 'rowcast'::regnamespace));
end $$;
