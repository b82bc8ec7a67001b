-- Runs after the API on every install and upgrade.
do $$
declare
    fresh constant boolean := not exists (select from rowcast._checkpoint);
    revocation text;
begin
    -- ALTER DEFAULT PRIVILEGES may have granted what was just created. Later grants on the public API stay.
    revoke all on all routines in schema rowcast from public;
    for revocation in
        select distinct format('revoke all on %s from %s', object, case grantee when 0 then 'public' else grantee::regrole::text end)
        from (select 'table ' || oid::regclass, relname, relowner, relacl from pg_class where relnamespace = 'rowcast'::regnamespace
              union all
              select 'routine ' || oid::regprocedure, proname, proowner, proacl from pg_proc where pronamespace = 'rowcast'::regnamespace
              union all
              select 'schema ' || nspname, '_', nspowner, nspacl from pg_namespace where nspname = 'rowcast_handlers'
             ) objects (object, name, owner, acl), aclexplode(acl)
        where grantee <> owner and (fresh or (name like '\_%' and object not like 'routine %'))
    loop
        execute revocation;
    end loop;
    grant select on rowcast._version to public;
    -- The views, the commands and the console call these with the reader's rights. They reveal nothing of anyone else's.
    grant execute on function rowcast._caller, rowcast._may_read, rowcast._micros, rowcast._amount, rowcast._unpack,
        rowcast._would_be_synchronous, rowcast._may_read_entity, rowcast._installer, rowcast._acts_as, rowcast._holds, rowcast._default_name,
        rowcast._category, rowcast._list to public;
    perform rowcast._apply_grants(oid) from pg_roles where oid in (select role from rowcast._grants);
    perform rowcast._define_audit_events();

    if fresh and not exists (select from rowcast._publication) then
        perform rowcast._create_publication();
    end if;

    if not exists (select from pg_event_trigger where evtname = 'rowcast_guard') then
        begin
            create event trigger rowcast_guard on ddl_command_end
            when tag in ('CREATE TABLE', 'ALTER TABLE', 'DROP TABLE', 'CREATE SCHEMA', 'DROP INDEX', 'DROP TYPE', 'DROP DOMAIN',
                         'DROP SCHEMA', 'DROP COLLATION', 'DROP EXTENSION', 'CREATE PUBLICATION', 'ALTER PUBLICATION', 'DROP PUBLICATION')
            execute function rowcast._guard();
        exception when insufficient_privilege then
            null;
        end;
    end if;
end $$;
