-- Repairing tables after DDL, and the daemon's check for those that need it.

-- Changes whenever anything changes that _reconcile or _switch would look at.
create or replace function rowcast._digests(targets bigint[])
returns table (entity_id bigint, digest numeric)
language plpgsql stable as $$
begin
    return query
    with recursive tree (id, oid, is_below) as (
        select id, relation::oid, false from rowcast._entities where id = any (targets) and not business
        union all
        select distinct s.entity_id, e.relation::oid, true
        from rowcast._view_sources s
        join rowcast._entities e on e.id = s.source_id
        where s.entity_id = any (targets)
        union all
        select tree.id, inhrelid, true
        from tree
        join pg_inherits on inhparent = tree.oid
    ),
    shared (version) as (
        select string_agg(version, ',' order by version)
        from (
            select concat(oid, '/', xmin) from pg_publication
            union all
            select concat(oid, '/', xmin) from pg_publication_namespace
            union all
            select srrelid::text from pg_subscription_rel
            union all
            select concat(oid, '/', xmin)
            from pg_publication_rel
            where prpubid not in (select oid from pg_publication where pubname = 'rowcast')
        ) rows (version)
    )
    select id, sum(hashtextextended(version, 0))
    from (
        select id, concat(c.oid, '/', c.xmin, '/', c.relnamespace::regnamespace, '/', pg_has_role(relowner, 'usage'))
        from tree
        join pg_class c using (oid)
        union all
        select id, concat(attrelid, '/', attnum, '/', a.xmin, case when atttypid >= 16384 and not is_below then
            rowcast._type_parts(atttypid) end)
        from tree
        join pg_attribute a on attrelid = tree.oid and attnum > 0
        union all
        select id, concat(indexrelid, '/', i.xmin)
        from tree
        join pg_index i on indrelid = tree.oid
        union all
        select id, r.oid::text
        from tree
        join pg_publication_rel r on prrelid = tree.oid
        union all
        select v.entity_id, concat(
            array(select r.xmin from pg_rewrite r where ev_class = any (rowcast._oids(v.analysis -> 'views'))),
            array(select p.xmin from pg_proc p where oid = any (rowcast._oids(v.analysis -> 'functions'))),
            exists (select from pg_roles where oid = v.read_by),
            array(
                select concat(e.relation::oid, rowcast._replacement(e)::oid)
                from rowcast._view_sources s
                join rowcast._entities e on e.id = s.source_id
                where s.entity_id = v.entity_id
                order by s.place))
        from rowcast._views v
        where v.entity_id = any (targets)
        union all
        select e.id, concat(
            e.xmin, '/', (select * from rowcast._replacements(e) limit 1), '/',
            exists (select from rowcast._activations a where a.entity_id = e.id and active), '/', shared.version, '/',
            exists (select from rowcast._tails t where t.entity_id = e.id), case when has_views then
            nullif(rowcast._feeds_view(e), false) end
        )
        from rowcast._entities e, shared, (select exists (select from rowcast._views)) any_view (has_views)
        where e.id = any (targets) and not business
    ) parts (id, version)
    group by id;
end $$;

create or replace function rowcast._note_checked(target bigint)
returns void
language plpgsql as $$
begin
    insert into rowcast._checked
    select d.*
    from rowcast._entities e, rowcast._digests(array[target]) d
    where e.id = target and not (rowcast._plan(e)).work and rowcast._new_routing(e) is null
    on conflict (entity_id) do update
    set digest = excluded.digest;
end $$;

-- Says so if the repair that failed was needed for the application's writes to work.
create or replace function rowcast._note_unrepaired(target bigint, cause text)
returns void
language plpgsql as $$
declare
    entity constant rowcast._entities := (select e from rowcast._entities e where id = target);
begin
    if entity.unrepaired is null and exists (
        select
        from rowcast._tree(entity.relation) t
        where t.is_leaf
            and entity.membership is not null
            and case t.identity
                when 'f' then rowcast._full_obstacle(t.relation) is not null
                else not (rowcast._own_identity(t.relation)).usable
            end
    ) then
        raise warning 'updates and deletes on % fail until rowcast can repair it: %', entity.relation, cause;
        update rowcast._entities
        set unrepaired = cause
        where id = (select id from rowcast._entities where id = target for no key update skip locked);
    end if;
end $$;

-- Repairs one entity without ever raising, and says whether it could.
create or replace function rowcast._repair(target bigint, lock_attempts integer)
returns boolean
language plpgsql set lock_timeout = '150ms' as $$
declare
    repaired boolean := true;
    step text;
begin
    -- Apart, because keeping writes working must not depend on the routing's lock.
    foreach step in array '{"select rowcast._reconcile($1, $2)", "select rowcast._switch($1)"}'::text[] loop
        begin
            execute step using target, lock_attempts;
        exception when others then
            repaired := false;
            perform rowcast._note_unrepaired(target, sqlerrm);
            if sqlstate <> '55P03' then
                raise warning 'rowcast cannot repair %: %',
                    (select name from rowcast._entities where id = target), sqlerrm;
            end if;
        end;
    end loop;
    return repaired;
end $$;

-- Repairs the tables that have changed since they were last in order. Returns whether there is more to do at once.
create or replace function rowcast._check_tables()
returns boolean
language plpgsql set lock_timeout = '150ms' as $$
declare
    changed record;
    started timestamptz;
    progressed boolean := false;
    has_patterns constant boolean := exists (select from rowcast._patterns);
begin
    if has_patterns and rowcast._leave_patterns(null) <> '{}' then
        return true;
    end if;
    for changed in
        select *
        from (
            select * from rowcast._digests(array(select id from rowcast._entities))
            except
            select * from rowcast._checked
        ) unchecked
        order by random()
    loop
        started := coalesce(started, clock_timestamp());
        if rowcast._repair(changed.entity_id, 1) then
            progressed := true;
            -- The digest from before the repair: DDL that commits meanwhile must not count as checked.
            begin
                insert into rowcast._checked
                values (changed.entity_id, changed.digest)
                on conflict (entity_id) do update
                set digest = excluded.digest;
            exception when lock_not_available then
                null;
            end;
        end if;
        -- A repair holds its table's lock until this returns.
        if clock_timestamp() > started + interval '200 ms' then
            return progressed;
        end if;
    end loop;
    return has_patterns and rowcast._join_patterns(null, 'later', clock_timestamp() + interval '200 ms');
end $$;
