-- The trust boundary: every routine that runs with the installer's rights. docs/security.md explains it.
--
-- Invariant: a role gets the installer's rights only through one of these seven, and what it may then do follows from
-- `current_user` at the moment of its call, never from the session, a setting or the call stack. Each pins its
-- search_path, which the internal routines inherit, and none of them evaluates text that its caller gave.

-- 1. Administrative calls. `_call` inserts a row, and a trigger that still runs as the caller puts its name in it.
-- A column's default would not do: a view over the table can give it another.
create or replace function rowcast._name_caller()
returns trigger
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
    new.caller := current_user;
    return new;
end $$;

create or replace function rowcast._answer_call()
returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp
set standard_conforming_strings = on set array_nulls = on set jit = off as $$
declare
    caller constant regrole := quote_ident(new.caller);
    answer text;
begin
    if tg_relid <> 'rowcast._calls'::regclass then
        raise exception 'this trigger belongs on rowcast._calls';
    end if;
    perform rowcast._authorize(caller, new.call), set_config('rowcast.applying', '', true);
    -- The statement is made of the routine's name and types. The arguments stay parameters.
    execute rowcast._call_statement(new.call) into answer using caller, new.arguments;
    perform set_config('rowcast.answer', (array[answer])::text, true);
    return null;
end $$;

-- A view's trigger would be simpler, but could not be made to fire under session_replication_role = replica.
-- They fire in the order of their names.
create trigger step_1 before insert on rowcast._calls for each row execute function rowcast._name_caller();
create trigger step_2 before insert on rowcast._calls for each row execute function rowcast._answer_call();
alter table rowcast._calls enable always trigger step_1, enable always trigger step_2;

-- 2 and 3. The application's calls, for whoever has the privilege `raise`. They do the same for every caller.
create or replace function rowcast.raise(
    event text,
    data jsonb default '{}',
    key text default null,
    legal_entity text default null,
    version text default null,
    correlation_id text default null,
    parameters jsonb default null,
    not_before timestamptz default null)
returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    head constant text := rowcast._signal_event(
        event, data, key, legal_entity, version, correlation_id, parameters, not_before);
begin
    if head is not null then
        perform rowcast._run_in_transaction(event, head::jsonb, data);
    end if;
end $$;

create or replace function rowcast.set_context(correlation_id text default null, acting_user text default null)
returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform rowcast._set_context(correlation_id, acting_user);
end $$;

-- 4, 5 and 6. The daemon's calls, for whoever has the privilege `run`. `api` is the digest of the SQL that it knows.
create or replace function rowcast._serve(api text, call text, given jsonb default '{}', payloads bytea[] default '{}')
returns jsonb
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform rowcast._admit_daemon(api);
    case call
        when 'take_leadership' then
            return to_jsonb(rowcast._take_leadership(given @> '{"has_mask_secret": true}'));
        when 'resume' then return rowcast._resume_point();
        when 'config' then return rowcast._config(check_rights => (given -> 'check_rights')::boolean);
        when 'save' then perform rowcast._save_progress(given, payloads);
        when 'save_merged' then perform rowcast._save_merged(given, payloads);
        when 'raise_scheduled' then return to_jsonb(rowcast._raise_scheduled());
        when 'layouts' then return rowcast._layouts();
        when 'selection' then return rowcast._selection(given);
        when 'check_tables' then return to_jsonb(rowcast._check_tables());
        when 'sweep' then return to_jsonb(rowcast._sweep());
        when 'save_redacted' then perform rowcast._save_redacted(given, payloads);
        when 'report_fault' then perform rowcast._report_fault(given ->> 'cause');
        when 'report_gap' then perform rowcast._report_gap(given ->> 'cause');
        when 'report_take_over' then
            perform rowcast._report_take_over((given -> 'endpoint_id')::bigint, given ->> 'cause');
        when 'report_upkeep' then perform rowcast._report_upkeep(given ->> 'task', given ->> 'cause');
        when 'report_backfill' then perform rowcast._report_backfill(given);
        when 'start_backfill' then return rowcast._backfill_start((given -> 'id')::bigint);
        when 'writers' then return rowcast._writers((given ->> 'table')::oid);
        when 'open_chunk' then return rowcast._open_chunk(given);
        when 'mark_chunk' then perform rowcast._mark_chunk((given -> 'numbers')::integer);
        when 'documents' then return rowcast._serve_documents(given);
        when 'run_subscriptions' then return rowcast._run_deferred(given ->> 'endpoint', given -> 'heads', payloads);
        when 'receive' then perform rowcast._receive(given ->> 'listener', given -> 'ids', payloads);
        when 'gauges' then return rowcast._gauges();
        when 'problem_codes' then return rowcast._problem_codes();
        when 'examine' then return rowcast._examine();
    end case;
    return 'null'::jsonb;
end $$;

create or replace function rowcast._fetch(api text, call text, given jsonb)
returns table (head jsonb, payload bytea)
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform rowcast._admit_daemon(api);
    case call
        when 'backlog' then return query select * from rowcast._read_backlog(given);
        when 'batches' then return query select * from rowcast._read_batches(given);
        when 'mergeable' then return query select * from rowcast._read_mergeable(given);
        when 'resends' then return query select * from rowcast._read_resends(given);
        when 'unredacted' then return query select * from rowcast._read_unredacted();
    end case;
end $$;

-- Apart from _serve, because arrays are far quicker to take than JSON.
create or replace function rowcast._keep_history(
    api text,
    endpoint text,
    numbers bigint[],
    entities bigint[],
    events text[],
    legal_entities text[],
    former_legal_entities text[],
    keys text[],
    correlation_ids text[],
    times bigint[],
    payloads bytea[])
returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform rowcast._admit_daemon(api);
    perform rowcast._store_history(
        endpoint, numbers, entities, events, legal_entities, former_legal_entities, keys, correlation_ids, times,
        payloads);
end $$;

-- 7. The DDL guard, which PostgreSQL calls. It repairs activated tables, and never fails the command.
create or replace function rowcast._guard()
returns event_trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp set lock_timeout = '150ms' set jit = off as $$
begin
    if current_setting('rowcast.reconciling', true) is distinct from 'on' then
        perform rowcast._repair_after_ddl(tg_tag);
    end if;
exception when others then
    raise warning 'rowcast could not check its tables after this command: %', sqlerrm;
end $$;
