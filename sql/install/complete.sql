-- Runs after the routines and views were defined anew, and makes whatever is derived from them.

-- A function that gains a parameter is another function, and takes over the grants. Calls that are under way and users'
-- own objects still name the former by its OID, so that is put aside, passes its calls on, and goes at a later upgrade.
do $$
declare
    obsolete record;
    statement text;
    name text;
    dependents text;
begin
    for obsolete in
        select old.oid::regprocedure as routine, new.oid::regprocedure as successor,
               old.proname, old.pronargs, old.proacl
        from pg_proc old
        left join pg_proc new
            on (new.pronamespace, new.proname) = (old.pronamespace, old.proname)
            and new.proargnames[:old.pronargs] = old.proargnames
            and new.pronargs > old.pronargs
            and old.pronamespace = 'rowcast'::regnamespace
        left join pg_language on pg_language.oid = old.prolang
        where old.pronamespace = 'rowcast'::regnamespace and old.prosrc = 'begin /* obsolete */ end'
           or (old.pronamespace, lanname) = ('rowcast_handlers'::regnamespace, 'sql')
              and not exists (select from pg_depend where (refclassid, refobjid) = (old.tableoid, old.oid))
    loop
        name := obsolete.routine;
        if obsolete.successor is null then
            execute format('drop routine %s', obsolete.routine);
            continue;
        end if;
        execute format('alter function %s set schema rowcast_handlers', obsolete.routine);
        execute format(
            'create or replace function rowcast_handlers.%I(%s) returns %s language sql as %L',
            obsolete.proname, pg_get_function_arguments(obsolete.routine), pg_get_function_result(obsolete.routine),
            (select format('select rowcast.%I(%s)', obsolete.proname, string_agg('$' || place, ', '))
             from generate_series(1, obsolete.pronargs) place));
        execute format('revoke all on routine %s from public', obsolete.successor);
        for statement in
            select format('grant execute on routine %s to %s', obsolete.successor, grantee::regrole)
            from aclexplode(obsolete.proacl)
            where grantee <> 0
        loop
            execute statement;
        end loop;
        -- It has only its caller's rights, and so follows later grants too.
        execute format('grant execute on routine %s to public', obsolete.routine);
        perform set_config(
            'rowcast.granted_before',
            (current_setting('rowcast.granted_before')::oid[] || obsolete.successor::oid)::text,
            true);
    end loop;
exception when dependent_objects_still_exist then
    get stacked diagnostics dependents = pg_exception_detail;
    raise exception 'this release no longer has %, and: %', name, dependents
        using hint = 'Drop those, run rowcast init, and create them again.', errcode = sqlstate;
end $$;

do $$
begin
    perform rowcast._define_audit_events();
    perform rowcast._generate_handler(s) from rowcast._subscriptions s;
    perform rowcast._compile(entity_id, event) from rowcast._business_events;
    perform rowcast._number_fields(entity_id)
    from rowcast._versions
    where event = '' and not fields @? '$[*].attnum'
    group by entity_id;
    perform rowcast._conceal(id) from rowcast._entity_shapes where hidden_columns <> '{}' or masks <> '{}';
    perform rowcast._switch(id) from rowcast._entities where business;
end $$;
