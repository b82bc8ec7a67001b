-- Functions that run with the installer's rights pin their search_path. The helpers that they call inherit it.

create or replace function rowcast._refuse(message text, remedy text, code text default 'invalid_parameter_value')
returns void language plpgsql as $$
begin
    raise exception using message = message, hint = remedy, errcode = code;
end $$;

-- "Did you mean", if one of the known words shares most of its letter pairs with the given one.
create or replace function rowcast._suggestion(given text, known text[]) returns text language sql immutable
return (select format('Did you mean %s? ', word) from unnest(known) word, lateral (
            select count(*) filter (where strpos('^' || word || '$', substr('^' || lower(given) || '$', at, 2)) > 0)
                   / (greatest(length(given), length(word)) + 1.0)
            from generate_series(1, least(length(given), 100) + 1) at) shared (share)
        where share >= 0.5 order by share desc limit 1);

-- The role that called the API, also inside a function that runs with the installer's rights.
-- Null inside a subscription, which runs in someone else's session.
create or replace function rowcast._caller() returns oid language plpgsql stable set search_path = pg_catalog, pg_temp as $$
declare
    stack text;
begin
    get diagnostics stack = pg_context;
    return case when strpos(stack, 'rowcast_handler_') = 0
                then to_regrole(quote_ident(coalesce(nullif(current_setting('role'), 'none'), session_user))) end;
end $$;

create or replace function rowcast._installer() returns regrole language sql stable
return (select nspowner from pg_namespace where nspname = 'rowcast');

create or replace function rowcast._acts_as(role regrole) returns boolean language sql stable
return coalesce(pg_has_role(rowcast._caller(), role, 'usage'), false);

-- The installer holds every privilege.
create or replace function rowcast._holds(variadic privileges text[]) returns boolean
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
begin
    return rowcast._acts_as(rowcast._installer())
        or exists (select from rowcast._grants where privilege = any (privileges) and rowcast._acts_as(role));
end $$;

-- Decoding ignores privileges and row-level security, so the API has to honour them.
create or replace function rowcast._may_read(relation regclass) returns boolean language sql stable
return coalesce(
    (select has_table_privilege(r.oid, c.oid, 'select')
            and has_schema_privilege(r.oid, c.relnamespace, 'usage')
            and (not c.relrowsecurity or r.rolsuper or r.rolbypassrls
                 or (pg_has_role(r.oid, c.relowner, 'usage') and not c.relforcerowsecurity))
     from pg_class c, pg_roles r
     where c.oid = relation and r.oid = (select rowcast._caller())),
    -- What was stored from a table that is gone belongs to the installer.
    rowcast._acts_as(rowcast._installer()));

create or replace function rowcast._may_read_entity(name text, business boolean, relation regclass) returns boolean language sql stable
return case when name = 'rowcast.audit' then rowcast._holds('view_security', 'manage_security') else business or rowcast._may_read(relation) end;

create or replace function rowcast._require_read(target bigint) returns void language plpgsql stable as $$
declare
    entity constant rowcast._entities := (select e from rowcast._entities e where id = target);
    caller constant regrole := rowcast._caller();
begin
    if rowcast._may_read_entity(entity.name, entity.business, entity.relation) then
        return;
    elsif entity.business then
        perform rowcast._refuse(format('role %s may not read the audit events', caller), 'They take the privilege view_security.',
            'insufficient_privilege');
    else
        perform rowcast._refuse(
            format('role %s may not read every row of %s', caller, coalesce(entity.relation::text, 'a dropped table')),
            (select case when has_table_privilege(caller, oid, 'select') and relrowsecurity
                         then format('Row-level security hides some. Run: ALTER ROLE %s BYPASSRLS;', caller)
                         else format('Run: GRANT USAGE ON SCHEMA %s TO %s; GRANT SELECT ON %s TO %2$s;',
                                     relnamespace::regnamespace, caller, entity.relation) end
             from pg_class where oid = entity.relation
             union all select 'Ask the role that installed rowcast.' limit 1),
            'insufficient_privilege');
    end if;
end $$;

create or replace function rowcast._version_number(version text) returns integer language plpgsql immutable strict as $$
begin
    if version !~* '^v?[1-9]\d{0,5}$' then
        perform rowcast._refuse(format('%L is not a version', version), 'Write v1, v2 and so on.');
    end if;
    return ltrim(version, 'vV')::integer;
end $$;

-- A list as it is typed into a command or a form.
create or replace function rowcast._list(typed text) returns text[] language sql immutable
return string_to_array(regexp_replace(trim(typed), '\s*,\s*', ',', 'g'), ',');

create or replace function rowcast._time(micros bigint) returns timestamptz language sql immutable
return to_timestamp(micros / 1000000) + (micros % 1000000) * interval '1 microsecond';

create or replace function rowcast._micros(moment timestamptz) returns bigint language sql stable
return extract(epoch from moment) * 1000000;

create or replace function rowcast._wake_daemon() returns void language sql
return pg_notify('rowcast', '');

-- Puts a row in the stream without leaving one in the table.
create or replace function rowcast._signal(kind text, detail text default null, data text default null) returns void language plpgsql as $$
declare
    place tid;
begin
    insert into rowcast._signals values (kind, detail, data) returning ctid into place;
    delete from rowcast._signals where ctid = place;
end $$;

-- Raises the audit event of an administrative call. The arguments must hold no secret.
create or replace function rowcast._audit(call text, arguments jsonb) returns void language plpgsql as $$
begin
    if rowcast._caller() is null and call <> 'suppress' then
        perform rowcast._refuse(format('a subscription cannot call rowcast.%s', call), 'Make the call yourself.', 'insufficient_privilege');
    end if;
    perform rowcast._signal('audit', jsonb_build_object('entity_id', id, 'event', call, 'version', 1)::text, jsonb_build_object(
        'role', coalesce(pg_get_userbyid(rowcast._caller()), ''), 'login', session_user, 'arguments', jsonb_strip_nulls(arguments))::text)
    from rowcast._entities where name = 'rowcast.audit';
end $$;

-- For changes that act at once. A later row could overtake the notification, so the stream says so too.
create or replace function rowcast._orders_changed() returns void language plpgsql as $$
begin
    perform rowcast._wake_daemon(), rowcast._signal('orders', pg_current_xact_id()::text);
end $$;

create or replace view rowcast._leader as
select l.pid, coalesce(a.state_change, now()) as last_seen, a.wait_event in ('ClientRead', 'ClientWrite') as waits_for_client
from rowcast._installation i
join pg_locks l on l.locktype = 'advisory' and l.granted and l.objsubid = 2 and l.classid = 1919907683
    and l.objid = i.leader_lock and l.database = (select oid from pg_database where datname = current_database())
left join pg_stat_activity a using (pid);

-- A leader that has been silent for this long is frozen or cut off.
create or replace view rowcast._running_daemon as
select pid from rowcast._leader where last_seen > now() - interval '30 seconds';

-- Slot names are cluster-wide, and a copy of this database remembers the original's.
create or replace view rowcast._slot as
select s.slot_name, s.plugin, s.active_pid, s.restart_lsn, s.confirmed_flush_lsn, s.wal_status, s.safe_wal_size,
       coalesce((to_jsonb(s) ->> 'failover')::boolean, false) as failover
from pg_replication_slots s
join rowcast._checkpoint c on c.slot = s.slot_name
where s.database = current_database();
