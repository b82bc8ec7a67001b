-- Removes what a configuration leaves out.

create or replace function rowcast._prune_activations(wanted rowcast._activations[], unchanged bigint[])
returns void
language plpgsql as $$
declare
    target bigint;
begin
    perform rowcast._lock_routing();
    for target in
        with gone as (
            delete from rowcast._activations a
            where endpoint_id in (select id from rowcast._configured_endpoints)
                and (entity_id, endpoint_id) not in (select entity_id, endpoint_id from rowcast._pattern_lanes)
                and not exists (select from unnest(unchanged) kept where kept = a.id)
                and not exists (
                    select
                    from unnest(wanted) w
                    where (w.entity_id, w.endpoint_id, w.event) = (a.entity_id, a.endpoint_id, a.event)
                        and w.legal_entity is not distinct from a.legal_entity)
            returning entity_id)
        select distinct entity_id from gone
    loop
        perform rowcast._withdraw(target);
    end loop;
end $$;

create or replace function rowcast._prune_settings(caller regrole, config jsonb, before jsonb)
returns void
language plpgsql as $$
begin
    perform rowcast._store_setting(caller, name, null::text)
    from jsonb_object_keys(before -> 'settings') name
    where name not in (select lower(key) from jsonb_object_keys(config -> 'settings') key);
end $$;

-- Logged events stay, and so does an endpoint that may still have events on their way.
create or replace function rowcast._prune_endpoints(caller regrole, config jsonb)
returns void
language plpgsql as $$
declare
    spare record;
begin
    for spare in
        select id, name, listens
        from rowcast._configured_endpoints
        where (config -> 'endpoints' ? name or config -> 'listeners' ? name) is not true
    loop
        if spare.listens then
            perform rowcast._remove_listener(caller, spare.name);
        elsif rowcast._unfinished(spare.id) is null then
            perform rowcast._remove_endpoint(caller, spare.name, false, null);
        else
            raise warning 'endpoint % stays for now, because it %; run rowcast wait, and prune again',
                spare.name, rowcast._unfinished(spare.id);
        end if;
    end loop;
end $$;

create or replace function rowcast._prune_patterns(kept bigint[])
returns void
language plpgsql as $$
declare
    spare constant bigint[] := array(
        select p.id
        from rowcast._patterns p
        join rowcast._configured_endpoints e on e.id = p.endpoint_id
        where p.id <> all (kept));
begin
    perform rowcast._leave(l) from rowcast._pattern_lanes l where pattern_id = any (spare);
    delete from rowcast._patterns where id = any (spare);
end $$;

create or replace function rowcast._warn_of_unpruned(config jsonb, before jsonb)
returns void
language plpgsql as $$
declare
    lacking record;
begin
    for lacking in
        select part, string_agg(key, ', ') as names
        from unnest('{entities,events}'::text[]) part, jsonb_object_keys(before -> part) key
        where (config -> part ? key) is not true
        group by part
    loop
        raise warning '% are never pruned, because consumers rely on them; the file lacks %',
            lacking.part, lacking.names;
    end loop;
end $$;
