-- Privileges are PostgreSQL's own grants on the API's functions and views, so what is not listed here is denied.
-- _grants records them by name, for the calls that act differently for a subscriber.

create or replace view rowcast._privileges (privilege, objects) as
with shared (catalog, switching, endpoints, monitoring, security) as (values (
    '{catalog,event_schema,asyncapi,activations,subscriptions}'::text[],
    '{activate,deactivate,remove_activation,subscribe,unsubscribe,endpoints,
      backfill,pause_backfill,resume_backfill,cancel_backfill,backfills}'::text[],
    '{add_endpoint,remove_endpoint,pause_endpoint,resume_endpoint,test_endpoint,_test_outcome,_mark,endpoints,errors,_error_page,_mentions,resend,
      discard,backlog,discard_backlog}'::text[],
    '{status,lanes,limits,settings,gaps,gap_backfills,endpoints,listeners,activations,backfills,traffic,_mark,_progress}'::text[],
    '{privileges,grants,assignments}'::text[]))
select privileges.* from shared, lateral (values
    ('monitor', monitoring),
    ('view_catalog', catalog || '{entities}'),
    ('activate', catalog || switching || '{entities,set_entity,define_event,define_version,_start_tail,_check_tail,_end_tails,
                                           _describe,_charset}'),
    ('manage_endpoints', monitoring || endpoints || '{set_limit,remove_limit,set_setting,add_listener,remove_listener,history,find_history,replay,export,apply}'),
    ('subscribe', catalog || switching || endpoints),
    ('raise', '{raise,set_context}'),
    ('suppress', '{suppress}'),
    ('view_security', security),
    ('manage_security', security || '{catalog,grant_privilege,revoke_privilege,assign_event,unassign_event}'),
    ('run', '{_lead,_resume,_orders,_save,_read_backlog,_read_retries,_report_fault,_report_gap,_describe,_charset,_check_tables,_sweep,
              _run_deferred,_keep_history,_receive,_gauges,_problem_codes,_examine,_backfill_start,_writers,_open_chunk,_mark_chunk,
              _report_backfill}')
) privileges;

create or replace function rowcast._apply_grants(grantee regrole) returns void language plpgsql as $$
declare
    held constant text[] := array(select unnest(objects) from rowcast._privileges join rowcast._grants using (privilege) where role = grantee);
    object record;
begin
    for object in select 'execute on routine ' || oid::regprocedure as what, proname as name from pg_proc where pronamespace = 'rowcast'::regnamespace
                  union all select 'select on ' || oid::regclass, relname from pg_class where relnamespace = 'rowcast'::regnamespace loop
        continue when not exists (select from rowcast._privileges where object.name = any (objects));
        execute format(case when object.name = any (held) then 'grant %s to %s' else 'revoke %s from %s' end, object.what, grantee);
    end loop;
    execute format(case when held <> '{}' then 'grant usage on schema rowcast to %s' else 'revoke usage on schema rowcast from %s' end, grantee);
end $$;

create or replace function rowcast._role(name text) returns regrole language plpgsql stable as $$
declare
    role constant regrole := (select oid from pg_roles where rolname in (name, lower(name)) order by rolname = name desc limit 1);
begin
    if role is null then
        perform rowcast._refuse(format('there is no role %L', name), 'Create it with CREATE ROLE first.', 'undefined_object');
    elsif role = rowcast._installer() then
        perform rowcast._refuse(format('%s installed rowcast, and may always do everything', role), 'Name another role.');
    end if;
    return role;
end $$;

create or replace function rowcast._privilege(given text) returns text language plpgsql stable as $$
begin
    if not exists (select from rowcast._privileges where privilege = lower(given)) then
        perform rowcast._refuse(format('there is no privilege %L', given),
            format('The privileges are %s.', (select string_agg(privilege, ', ') from rowcast._privileges)));
    end if;
    return lower(given);
end $$;

-- Ends the activations and subscriptions whose subscriber may no longer have them.
create or replace function rowcast._enforce_assignments() returns void language plpgsql as $$
declare
    lapsed rowcast._activations;
begin
    for lapsed in
        update rowcast._activations a set active = false
        where active and subscriber is not null and not (
            rowcast._is_assigned(subscriber, entity_id, event, legal_entity)
            and exists (select from rowcast._grants g where privilege = 'subscribe' and pg_has_role(subscriber, g.role, 'usage')))
        returning *
    loop
        perform rowcast._drop_subscription(id) from rowcast._subscriptions
        where (entity_id, endpoint_id, event) = (lapsed.entity_id, lapsed.endpoint_id, lapsed.event) and legal_entity is not distinct from lapsed.legal_entity;
        perform rowcast._withdraw(lapsed.entity_id);
    end loop;
    perform rowcast._drop_subscription(s.id) from rowcast._subscriptions s join rowcast._endpoints p on p.id = s.endpoint_id
    where s.phase < 100 and not pg_has_role(p.owner, rowcast._installer(), 'usage')
      and not exists (select from rowcast._grants g where privilege = 'activate' and pg_has_role(p.owner, g.role, 'usage'));
end $$;

create or replace function rowcast.grant_privilege(role text, privilege text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    insert into rowcast._grants values (rowcast._role(role), rowcast._privilege(privilege)) on conflict do nothing;
    perform rowcast._apply_grants(rowcast._role(role)), rowcast._audit('grant_privilege', jsonb_build_object('role', role, 'privilege', privilege));
end $$;

create or replace function rowcast.revoke_privilege(role text, privilege text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    grantee constant regrole := rowcast._role(role);
    name constant text := rowcast._privilege(privilege);
begin
    delete from rowcast._grants g where (g.role, g.privilege) = (grantee, name);
    perform rowcast._apply_grants(grantee), rowcast._enforce_assignments();
    perform rowcast._audit('revoke_privilege', jsonb_build_object('role', role, 'privilege', privilege));
end $$;

-- `event` is an event's name, or an entity's for all of its events. It replaces the role's earlier assignment.
create or replace function rowcast.assign_event(event text, role text, legal_entities text[] default null) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    chosen constant record := rowcast._find_events(event, or_entity => true);
    grantee constant regrole := rowcast._role(role);
begin
    if legal_entities = '{}' or array_position(legal_entities, null) is not null then
        perform rowcast._refuse('the list of legal entities is empty or holds a null', 'Name some, or leave it out for all.');
    end if;
    delete from rowcast._assignments s where (s.entity_id, s.role) = (chosen.entity_id, grantee) and s.event = any (chosen.events);
    insert into rowcast._assignments (role, entity_id, event, legal_entity)
    select distinct grantee, chosen.entity_id, word, company from unnest(chosen.events) word, unnest(coalesce(legal_entities, '{null}')) company;
    perform rowcast._enforce_assignments();
    perform rowcast._audit('assign_event', jsonb_build_object('event', event, 'role', role, 'legal_entities', legal_entities));
end $$;

create or replace function rowcast.unassign_event(event text, role text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    chosen constant record := rowcast._find_events(event, or_entity => true);
    grantee constant regrole := rowcast._role(role);
begin
    delete from rowcast._assignments s where (s.entity_id, s.role) = (chosen.entity_id, grantee) and s.event = any (chosen.events);
    perform rowcast._enforce_assignments(), rowcast._audit('unassign_event', jsonb_build_object('event', event, 'role', role));
end $$;

create or replace view rowcast.privileges as
select privilege from rowcast._privileges;

create or replace view rowcast.grants as
select r.rolname as role, g.privilege from rowcast._grants g join pg_roles r on r.oid = g.role;

create or replace view rowcast.assignments as
select r.rolname as role, e.name || '.' || s.event as event, s.legal_entity
from rowcast._assignments s join rowcast._entities e on e.id = s.entity_id join pg_roles r on r.oid = s.role;

create or replace function rowcast._define_audit_events() returns void language plpgsql as $$
begin
    perform rowcast._define_event('rowcast.audit.' || call, '{
        "role": {"type": "text", "description": "The role that made the call"},
        "login": {"type": "text", "description": "The role that the session logged in as"},
        "arguments": {"type": "jsonb", "description": "Its arguments, without secrets"}}',
        format('Someone called rowcast.%s', call), 1, false, null)
    from (select distinct proname from pg_proc where pronamespace = 'rowcast'::regnamespace and proname !~ '^_'
          and proname not in ('raise', 'set_context', 'event_schema', 'asyncapi', 'create_slot', 'find_history', 'export')) calls (call);
end $$;
