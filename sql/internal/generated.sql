-- Runs code that a role wrote, or chose, with that role's rights.
--
-- Invariant: such code is only reached through a definer in rowcast_handlers that the role owns, whose text rowcast
-- made, and that nobody else may execute. Its owner cannot change that text. With USAGE on the schema, as
-- pg_read_all_data gives, it could alter the function's other properties, so the text first checks whom it runs as.

-- `signature` ends in a parameter `runs_as name`, for which the caller gives the role's name.
create or replace function rowcast._generate_definer(
    signature text, result text, settings text, statements text, role regrole)
returns void
language plpgsql as $$
declare
    name constant text := 'rowcast_handlers.' || split_part(signature, '(', 1);
    body constant text := format(
        'begin if runs_as operator(pg_catalog.<>) current_user then raise exception %L; end if; %s end',
        'its function in rowcast_handlers was altered; run rowcast init while no daemon runs', statements);
    routine pg_proc := (select p from pg_proc p where oid = to_regproc(name));
    grantee oid;
begin
    if (routine.prosrc, routine.proowner, routine.prosecdef) = (body, role::oid, true) then
        return;
    elsif not pg_has_role(role, 'usage') then
        perform rowcast._refuse(
            format('role %I must inherit from %s to run functions with its rights', current_user, role),
            format('Run: GRANT %s TO %I;', role, current_user),
            'insufficient_privilege');
    end if;
    if routine.oid is not null then
        execute format('drop function %s', name);
    end if;
    execute format('create function rowcast_handlers.%s returns %s language plpgsql security definer %s as %L',
                   signature, result, settings, body);
    select * into routine from pg_proc where oid = to_regproc(name);
    for grantee in
        select 0 union select acl.grantee from aclexplode(routine.proacl) acl where acl.grantee <> routine.proowner
    loop
        execute format(
            'revoke all on function %s from %s', name, coalesce(nullif(grantee, 0)::regrole::text, 'public'));
    end loop;
    if role = rowcast._installer() or (select rolsuper from pg_roles where rolname = current_user) then
        execute format('alter function %s owner to %s', name, role);
    else
        -- Two grants on one schema at once would fail.
        lock table rowcast._calls in share update exclusive mode;
        execute format('grant create on schema rowcast_handlers to %s', role);
        execute format('alter function %s owner to %s', name, role);
        execute format('revoke create on schema rowcast_handlers from %s', role);
    end if;
end $$;

-- Under these, values have the text that the stream gives them.
create or replace function rowcast._stream_text_settings()
returns text
language sql immutable
return 'set TimeZone = ''UTC'' set DateStyle = ''ISO, MDY'' set IntervalStyle = postgres set extra_float_digits = 1 '
    'set bytea_output = hex set lc_monetary = ''C'' set quote_all_identifiers = off '
    'set standard_conforming_strings = on';

-- Whatever such code leaves for the commit would run with the rights of the session.
create or replace function rowcast._refuse_work_at_commit()
returns void
language plpgsql as $$
declare
    deferring constant oid[] := array(
        select tgrelid from pg_trigger where tgdeferrable and (tgconstrrelid = 0 or not tgisinternal));
begin
    if exists (select from pg_cursors where is_holdable) or deferring <> '{}' and exists (
        select from pg_locks where pid = pg_backend_pid() and relation = any (deferring) and mode = 'RowExclusiveLock')
    then
        raise exception 'it left a cursor WITH HOLD open, or wrote to a table with a deferrable trigger '
            'or unique constraint';
    end if;
end $$;
