-- The functions that change something. Each runs as its caller, and hands its arguments to the internal routine of
-- its name through the boundary. `raise` and `set_context` are part of the boundary themselves.

create or replace function rowcast._call(call text, variadic arguments text[] default '{}')
returns text
language plpgsql set search_path = pg_catalog, pg_temp set array_nulls = on as $$
begin
    insert into rowcast._calls (call, arguments) values (call, arguments);
    return (current_setting('rowcast.answer')::text[])[1];
end $$;

create or replace function rowcast.add_endpoint(name text, url text, options jsonb default '{}')
returns void
language sql
return rowcast._call('add_endpoint', name, url, options::text)::void;

create or replace function rowcast.alter_endpoint(name text, url text default null, options jsonb default null)
returns void
language sql
return rowcast._call('alter_endpoint', name, url, options::text)::void;

create or replace function rowcast.pause_endpoint(endpoint text)
returns void
language sql
return rowcast._call('pause_endpoint', endpoint)::void;

create or replace function rowcast.resume_endpoint(endpoint text)
returns void
language sql
return rowcast._call('resume_endpoint', endpoint)::void;

create or replace function rowcast.remove_endpoint(
    endpoint text,
    discard boolean default false,
    move_to text default null)
returns void
language sql
return rowcast._call('remove_endpoint', endpoint, discard::text, move_to)::void;

create or replace function rowcast.test_endpoint(endpoint text, event text default null, data jsonb default null)
returns text
language sql
return rowcast._call('test_endpoint', endpoint, event, data::text);

create or replace function rowcast.add_listener(name text, url text, options jsonb default '{}')
returns void
language sql
return rowcast._call('add_listener', name, url, options::text)::void;

create or replace function rowcast.remove_listener(name text)
returns void
language sql
return rowcast._call('remove_listener', name)::void;

create or replace function rowcast.activate(
    entity text,
    endpoint text,
    events text[] default null,
    legal_entity text default null,
    matching jsonb default null,
    watch text[] default null,
    version text default null,
    matching_before jsonb default null,
    excluding text[] default null)
returns void
language sql
return rowcast._call(
    'activate', entity, endpoint, events::text, legal_entity, matching::text, watch::text, version,
    matching_before::text, excluding::text)::void;

create or replace function rowcast.deactivate(
    entity text,
    endpoint text,
    events text[] default null,
    legal_entity text default null,
    exactly boolean default false)
returns bigint
language sql
return rowcast._call('deactivate', entity, endpoint, events::text, legal_entity, exactly::text)::bigint;

create or replace function rowcast.remove_activation(
    entity text,
    endpoint text,
    events text[] default null,
    legal_entity text default null,
    exactly boolean default false)
returns bigint
language sql
return rowcast._call('remove_activation', entity, endpoint, events::text, legal_entity, exactly::text)::bigint;

create or replace function rowcast.suppress()
returns void
language sql
return rowcast._call('suppress')::void;

create or replace function rowcast.suppress(endpoint text)
returns void
language sql
return rowcast._call('suppress', coalesce(endpoint, ''))::void;

create or replace function rowcast.cancel_event(id bigint)
returns boolean
language sql
return rowcast._call('cancel_event', id::text)::boolean;

create or replace function rowcast.backfill(
    entity text,
    endpoint text,
    legal_entity text default null,
    matching jsonb default null)
returns bigint
language sql
return rowcast._call('backfill', entity, endpoint, legal_entity, matching::text)::bigint;

create or replace function rowcast.pause_backfill(id bigint)
returns void
language sql
return rowcast._call('pause_backfill', id::text)::void;

create or replace function rowcast.resume_backfill(id bigint)
returns void
language sql
return rowcast._call('resume_backfill', id::text)::void;

create or replace function rowcast.cancel_backfill(id bigint)
returns void
language sql
return rowcast._call('cancel_backfill', id::text)::void;

create or replace function rowcast.set_entity(
    entity text,
    name text default null,
    category text default null,
    legal_entity_column text default null,
    old_row text default null,
    numbers_as_strings boolean default null,
    excluded_columns text[] default null,
    skip_unchanged boolean default null,
    included_columns text[] default null,
    masked_columns jsonb default null)
returns void
language sql
return rowcast._call(
    'set_entity', entity, name, category, legal_entity_column, old_row, numbers_as_strings::text,
    excluded_columns::text, skip_unchanged::text, included_columns::text, masked_columns::text)::void;

create or replace function rowcast.erase(entity text, key jsonb)
returns void
language sql
return rowcast._call('erase', entity, key::text)::void;

create or replace function rowcast.define_entity(
    entity text,
    root text default null,
    key text[] default null,
    joins jsonb default null)
returns void
language sql
return rowcast._call('define_entity', entity, root, key::text, joins::text)::void;

create or replace function rowcast.define_version(entity text, version text, fields jsonb)
returns void
language sql
return rowcast._call('define_version', entity, version, fields::text)::void;

create or replace function rowcast.define_event(
    name text,
    fields jsonb,
    description text default null,
    version text default 'v1',
    company_specific boolean default null)
returns void
language sql
return rowcast._call('define_event', name, fields::text, description, version, company_specific::text)::void;

create or replace function rowcast.subscribe(
    event text,
    handler text,
    phase integer default 100,
    on_error text default 'rollback',
    legal_entity text default null)
returns void
language sql
return rowcast._call('subscribe', event, handler, phase::text, on_error, legal_entity)::void;

create or replace function rowcast.unsubscribe(event text, handler text)
returns void
language sql
return rowcast._call('unsubscribe', event, handler)::void;

create or replace function rowcast.pause_subscription(event text, handler text)
returns void
language sql
return rowcast._call('pause_subscription', event, handler)::void;

create or replace function rowcast.resume_subscription(event text, handler text)
returns void
language sql
return rowcast._call('resume_subscription', event, handler)::void;

create or replace function rowcast.set_limit(
    events bigint,
    per interval,
    entity text default null,
    endpoint text default null,
    mode text default 'delay')
returns void
language sql
return rowcast._call('set_limit', events::text, per::text, entity, endpoint, mode)::void;

create or replace function rowcast.remove_limit(
    per interval default null,
    entity text default null,
    endpoint text default null)
returns bigint
language sql
return rowcast._call('remove_limit', per::text, entity, endpoint)::bigint;

create or replace function rowcast.set_setting(name text, value text, endpoint text default null)
returns void
language sql
return rowcast._call('set_setting', name, value, endpoint)::void;

create or replace function rowcast.set_setting(name text, value bigint, endpoint text default null)
returns void
language sql
return rowcast._call('set_setting', name, value::text, endpoint)::void;

create or replace function rowcast.discard_backlog(
    endpoint text,
    entity text default null,
    stored_before timestamptz default null)
returns bigint
language sql
return rowcast._call('discard_backlog', endpoint, entity, to_json(stored_before) #>> '{}')::bigint;

create or replace function rowcast.resend(ids bigint[], endpoint text default null)
returns bigint
language sql
return rowcast._call('resend', ids::text, endpoint)::bigint;

create or replace function rowcast.resend(id bigint, endpoint text default null)
returns bigint
language sql
return rowcast._call('resend', array[id]::text, endpoint)::bigint;

create or replace function rowcast.discard(ids bigint[])
returns bigint
language sql
return rowcast._call('discard', ids::text)::bigint;

create or replace function rowcast.discard(id bigint)
returns bigint
language sql
return rowcast._call('discard', array[id]::text)::bigint;

create or replace function rowcast.grant_privilege(role text, privilege text)
returns void
language sql
return rowcast._call('grant_privilege', role, privilege)::void;

create or replace function rowcast.revoke_privilege(role text, privilege text)
returns void
language sql
return rowcast._call('revoke_privilege', role, privilege)::void;

create or replace function rowcast.assign_event(event text, role text, legal_entities text[] default null)
returns void
language sql
return rowcast._call('assign_event', event, role, legal_entities::text)::void;

create or replace function rowcast.unassign_event(event text, role text)
returns void
language sql
return rowcast._call('unassign_event', event, role)::void;

create or replace function rowcast.set_source(source text)
returns void
language sql
return rowcast._call('set_source', source)::void;

create or replace function rowcast.create_slot()
returns void
language sql
return rowcast._call('create_slot')::void;

create or replace function rowcast.replay(
    endpoint text,
    event text default null,
    key text default null,
    correlation_id text default null,
    since timestamptz default null,
    until timestamptz default null)
returns bigint
language sql
return rowcast._call(
    'replay',
    endpoint,
    array(select control_number from rowcast.find_history(event, key, correlation_id, since, until))::text,
    jsonb_build_object('event', event, 'correlation_id', correlation_id, 'since', since, 'until', until)::text)::bigint;

create or replace function rowcast.trace(
    entity text default null,
    key jsonb default null,
    number bigint default null,
    correlation_id text default null,
    most integer default 1000)
returns table (control_number bigint, "time" timestamptz, event text, endpoint text, outcome text, detail text)
language sql
begin atomic
    select *
    from jsonb_to_recordset(
        rowcast._call('find_trace', entity, key::text, number::text, correlation_id, most::text)::jsonb
    ) changes (control_number bigint, "time" timestamptz, event text, endpoint text, outcome text, detail text);
end;

create or replace function rowcast.apply(config jsonb, prune boolean default false, dry_run boolean default false)
returns table (change text, kind text, name text, before jsonb, after jsonb)
language sql
begin atomic
    select *
    from jsonb_to_recordset(rowcast._call('apply', config::text, prune::text, dry_run::text)::jsonb)
         changes (change text, kind text, name text, before jsonb, after jsonb);
end;

-- A procedure, because a slot cannot be made in a transaction that has written. One that commits cannot pin its
-- search_path, so this names nothing without its schema.
create or replace procedure rowcast.recover(answer text default null, above bigint default null)
language plpgsql as $$
declare
    keep_slot constant pg_catalog.text := rowcast._call('recover', answer, above::pg_catalog.text);
begin
    if keep_slot is not null then
        commit;
        perform rowcast._call('start_slot', keep_slot);
    end if;
end $$;
