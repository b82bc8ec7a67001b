-- Who may use what. `_api` is the one list: both PostgreSQL's grants and the check of each call follow from it.

-- `access` is `call` for what passes through _answer_call, `grant` for what a grant alone protects, and `anyone` for
-- routines that have only their caller's rights. The installer holds every privilege, and so needs none listed.
create or replace view rowcast._api (name, access, privileges) as
select name, access, privileges::text[]
from (values
    ('call', '{activate,subscribe}',
     '{activate,deactivate,remove_activation,subscribe,unsubscribe,backfill,pause_backfill,resume_backfill,
       cancel_backfill,pause_subscription,resume_subscription}'),
    ('call', '{activate}',
     '{set_entity,define_entity,define_event,define_version,start_tail,check_tail,tail_documents,end_tails}'),
    ('call', '{activate,run}', '{describe}'),
    ('call', '{manage_endpoints,subscribe}',
     '{add_endpoint,alter_endpoint,remove_endpoint,pause_endpoint,resume_endpoint,test_endpoint,test_outcome,resend,
       discard,discard_backlog}'),
    ('call', '{manage_endpoints}',
     '{set_limit,remove_limit,set_setting,add_listener,remove_listener,replay,apply,erase}'),
    ('call', '{monitor,manage_endpoints,subscribe}', '{mark,look_up_key}'),
    ('call', '{monitor,manage_endpoints}', '{progress,find_trace}'),
    ('call', '{suppress}', '{suppress}'),
    ('call', '{raise,manage_endpoints}', '{cancel_event}'),
    ('call', '{manage_security}', '{grant_privilege,revoke_privilege,assign_event,unassign_event,check_assignment}'),
    ('call', '{}', '{set_source,create_slot,recover,start_slot,take_over,take_over_state}'),

    ('grant', '{raise}', '{raise,set_context}'),
    ('grant', '{raise,manage_endpoints}', '{scheduled}'),
    ('grant', '{monitor,manage_endpoints}', '{trace}'),
    ('grant', '{run}', '{_serve,_fetch,_keep_history}'),
    ('grant', '{monitor,manage_endpoints}', '{status,lanes,limits,settings,gaps,gap_backfills,listeners,traffic}'),
    ('grant', '{monitor,manage_endpoints}', '{_totals,_shown_lanes,_shown_findings,_endpoint_settings,_search}'),
    ('grant', '{monitor,manage_endpoints,activate,subscribe}', '{endpoints,backfills,_shown_endpoints}'),
    ('grant', '{monitor,manage_endpoints,activate,subscribe,view_catalog}', '{activations,_activation_groups}'),
    ('grant', '{monitor,manage_endpoints,activate,view_catalog}', '{patterns}'),
    ('grant', '{view_catalog,activate}', '{entities,entity_sources,_columns}'),
    ('grant', '{view_catalog,activate,subscribe}',
     '{event_schema,asyncapi,subscriptions,_visible_shapes,_visible_channels,_visible_source,_relation,
       _legal_entities}'),
    ('grant', '{view_catalog,activate,subscribe,manage_security}', '{catalog,_subjects}'),
    ('grant', '{manage_endpoints,subscribe}',
     '{errors,backlog,_error_ids,_error_page,_error_window,_error_groups,_confirm_errors,_chosen_errors,_entity_name,
       _entity_names,_visible_backlog,_batch_ends,_backlog_page,_waiting_lanes,_unused_endpoint_name}'),
    ('grant', '{manage_endpoints}', '{history,find_history,_visible_history,export,_visible_configuration}'),
    ('grant', '{view_security,manage_security}', '{privileges,grants,assignments}'),
    ('grant',
     '{monitor,view_catalog,activate,manage_endpoints,subscribe,raise,suppress,view_security,manage_security,run}',
     '{_permitted,_reader_state,_has_privilege,_is_daemon_running,_unless_all}'),

    ('anyone', '{}',
     '{_amount,_base_type,_broken_field,_call,_carry_nullable,_category,_charset,_column_now,_default_name,
       _find_table,_following_version,_installer,_lineage,_list,_may_read,_may_read_entity,_mentions,_micros,
       _pick_version,_refuse,_row_key,_schema,_shown_type,_stored_key,_has_key,_table_events,_table_fields,_type_kind,
       _type_schema,_unpack,_url_parts,_version_number,_would_be_synchronous,_cause_group,_typed_key,
       _body_strings,_scalar_schema,_data_schema,_event_kind,_envelope_schema,_own_properties,_component_name}')
) groups (access, privileges, names), unnest(names::text[]) name;

create or replace view rowcast._privileges (privilege) as
select unnest('{monitor,view_catalog,activate,manage_endpoints,subscribe,raise,suppress,view_security,manage_security,
                run}'::text[]);

create or replace view rowcast._role_privileges as
select role, privilege from rowcast._grants
union all
select rowcast._installer(), privilege from rowcast._privileges;

-- Whoever reads a view, with its privileges.
create or replace view rowcast._reader as
select quote_ident(current_user)::regrole as role,
       array(select privilege from rowcast._role_privileges where pg_has_role(role, 'usage')) as privileges;

create or replace function rowcast._acts_as(caller regrole, role regrole)
returns boolean
language sql stable
return coalesce(pg_has_role(caller, role, 'usage'), false);

create or replace function rowcast._privileges_of(caller regrole)
returns text[]
language plpgsql stable as $$
begin
    return array(select privilege from rowcast._role_privileges where rowcast._acts_as(caller, role));
end $$;

create or replace function rowcast._holds(caller regrole, variadic privileges text[])
returns boolean
language sql stable
return rowcast._privileges_of(caller) && privileges;

create or replace function rowcast._authorize(caller regrole, call text)
returns void
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
declare
    needed constant text[] := (select privileges from rowcast._api where name = call and access = 'call');
begin
    if needed is null then
        perform rowcast._refuse(format('there is no call %L', call), 'Use the functions of docs/sql.md.');
    elsif not (rowcast._acts_as(caller, rowcast._installer()) or rowcast._holds(caller, variadic needed)) then
        perform rowcast._refuse(
            format('permission denied for rowcast.%s to role %s', call, caller),
            case when needed = '{}' then 'It is only for the installer.'
                 else format('This takes a privilege: %s.', array_to_string(needed, ' or ')) end,
            'insufficient_privilege');
    -- Against accidents only: a function that clears the variable still has no more than its subscriber's rights.
    elsif call not in ('suppress', 'cancel_event') and rowcast._context() ? 'chain_depth' then
        perform rowcast._refuse(
            format('a subscription cannot call rowcast.%s', call), 'Make the call yourself.', 'insufficient_privilege');
    end if;
end $$;

-- Calls the internal routine of a call's name, with the caller in $1 and the arguments as text in $2.
create or replace function rowcast._call_statement(call text)
returns text
language plpgsql stable strict as $$
declare
    routine constant pg_proc := (select p from pg_proc p where oid = format('rowcast.%I', '_' || call)::regproc);
    skipped constant integer := case when routine.proargnames[1] = 'caller' then 1 else 0 end;
    arguments text[] := array_fill('$1'::text, array[skipped]);
begin
    for position in 1..routine.pronargs - skipped loop
        arguments := arguments || format('$2[%s]::%s', position, routine.proargtypes[position - 1 + skipped]::regtype);
    end loop;
    return format('select rowcast.%I(%s)::text', routine.proname, array_to_string(arguments, ', '));
end $$;

-- Its lock on _version also keeps a call from overlapping an upgrade.
create or replace function rowcast._admit_daemon(api text)
returns void
language plpgsql stable as $$
begin
    if api is distinct from (select v.api from rowcast._version v) then
        perform rowcast._refuse(
            'the rowcast schema is from another release',
            'Run the rowcast that last ran init.',
            'object_not_in_prerequisite_state');
    -- Besides EXECUTE, which a grant on all functions of the schema would also give.
    elsif not exists (
        select from rowcast._role_privileges where privilege = 'run' and pg_has_role(session_user, role, 'member'))
    then
        perform rowcast._refuse(
            'permission denied: the daemon takes the privilege run', 'Ask for it.', 'insufficient_privilege');
    end if;
end $$;

create or replace function rowcast._apply_grants(grantee regrole)
returns void
language plpgsql as $$
declare
    held constant text[] := array(select privilege from rowcast._grants where role = grantee);
    statement text;
begin
    for statement in
        select format(
            case when privileges && held then 'grant %s %s to %s' else 'revoke %s %s from %s' end,
            action, string_agg(object, ', '), grantee)
        from (
            select 'execute on routine', oid::regprocedure::text, proname
            from pg_proc
            where pronamespace = 'rowcast'::regnamespace
            union all
            select 'select on', oid::regclass::text, relname
            from pg_class
            where relnamespace = 'rowcast'::regnamespace
        ) objects (action, object, name)
        join rowcast._api using (name)
        where privileges <> '{}'
        group by action, privileges && held
    loop
        execute statement;
    end loop;
    execute format(
        case when held <> '{}' then 'grant usage on schema rowcast to %s'
             else 'revoke usage on schema rowcast from %s' end,
        grantee);
end $$;

create or replace function rowcast._may_read_as(role regrole, entity rowcast._entities)
returns boolean
language sql stable
return rowcast._may_read_entity(
    role, case when (entity).business then rowcast._privileges_of(role) end, (entity).name, (entity).relation,
    (entity).business);

create or replace function rowcast._require_read(caller regrole, target bigint)
returns void
language plpgsql stable as $$
declare
    entity constant rowcast._entities := (select e from rowcast._entities e where id = target);
begin
    if rowcast._may_read_as(caller, entity) then
        return;
    elsif entity.business then
        perform rowcast._refuse(
            format('role %s may not read the audit events', caller),
            'They take the privilege view_security.',
            'insufficient_privilege');
    end if;
    perform rowcast._refuse(
        format('role %s may not read every row of %s', caller, coalesce(entity.relation::text, 'a dropped table')),
        coalesce((
            select case
                when has_table_privilege(caller, oid, 'select') and relrowsecurity
                then format('Row-level security hides some. Run: ALTER ROLE %s BYPASSRLS;', caller)
                else format('Run: GRANT USAGE ON SCHEMA %s TO %s; GRANT SELECT ON %s TO %2$s;',
                            relnamespace::regnamespace, caller, entity.relation) end
            from pg_class
            where oid = entity.relation), 'Ask the role that installed rowcast.'),
        'insufficient_privilege');
end $$;
