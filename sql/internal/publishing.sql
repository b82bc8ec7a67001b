-- Keeps each entity's table, the publication and the routing in the stream in line with the activations.
--
-- Invariant: a table is published only while its writes work, and whenever a wanted table was out of the
-- publication a gap is on record. Activating, deactivating, the DDL guard and the daemon's check all go through
-- _reconcile, which locks and writes nothing when all is in order.

create or replace view rowcast._memberships as
select r.oid, r.prrelid::regclass as relation, r.prqual is not null or r.prattrs is not null as filtered
from pg_publication_rel r
join pg_publication p on p.oid = r.prpubid
where p.pubname = 'rowcast';

create or replace view rowcast._own_memberships as
select * from rowcast._memberships m where not exists (select from rowcast._inheritors where relation = m.relation);

create or replace function rowcast._is_active(entity_id bigint)
returns boolean
language sql stable
return exists (select from rowcast._activations a where a.entity_id = _is_active.entity_id and active);

-- Other tables that now have a name which the entity's table had.
create or replace function rowcast._replacements(entity rowcast._entities)
returns setof oid
language sql stable rows 1 as $$
    select c.oid
    from unnest(entity.table_schemas, entity.table_names) had (schema, name)
    join pg_namespace n on n.nspname = had.schema
    join pg_class c on c.relnamespace = n.oid and c.relname = had.name
    where c.oid is distinct from entity.relation
      and case
          when exists (select from rowcast._views where entity_id = entity.id) then c.relkind = 'v'
          else c.relkind in ('r', 'p')
      end
$$;

-- Here and elsewhere a generic plan is forced, because a query on an array would be planned again at each call.
create or replace function rowcast._replacement(entity rowcast._entities)
returns regclass
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
begin
    return (select * from rowcast._replacements(entity) limit 1);
end $$;

create or replace function rowcast._new_name(entity rowcast._entities)
returns table (schema name, name name)
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
begin
    return query
    select n.nspname, c.relname
    from pg_class c
    join pg_namespace n on n.oid = c.relnamespace
    where c.oid = entity.relation
    except
    select * from unnest(entity.table_schemas, entity.table_names);
end $$;

-- Notes that an entity's table was renamed or dropped.
create or replace function rowcast._note_names(target bigint)
returns void
language plpgsql as $$
begin
    update rowcast._entities e
    set relation = (select oid from pg_class where oid = e.relation),
        table_schemas = table_schemas || array(select schema from rowcast._new_name(e)),
        table_names = table_names || array(select name from rowcast._new_name(e))
    where id = target
      and (exists (select from rowcast._new_name(e))
           or e.relation is not null and not exists (select from pg_class where oid = e.relation));
end $$;

-- Taken before any table's lock, because the application's own DDL may hold it through the guard.
create or replace function rowcast._lock_routing()
returns void
language plpgsql set lock_timeout = '3s' as $$
begin
    perform from rowcast._installation for no key update;
exception when lock_not_available then
    perform rowcast._refuse(
        concat('another open transaction has changed an activation, or the shape of an activated table', (
            select format(': that of process %s (%s)', pid, usename)
            from pg_stat_activity
            where backend_xid = (select xmax from rowcast._installation))),
        'Try again when it has ended.',
        'lock_not_available'
    );
end $$;

create or replace function rowcast._require_table(entity rowcast._entities)
returns void
language plpgsql stable as $$
begin
    perform rowcast._refuse(
        format('the table of %s was dropped', entity.name),
        'Create it again, or deactivate its entity.',
        'undefined_table'
    )
    where not exists (select from pg_class where oid = entity.relation);
end $$;

-- The table as a statement names it: with its partitions, and without tables that inherit from it.
create or replace function rowcast._only(root regclass)
returns text
language sql stable
return (select case relkind when 'p' then '' else 'only ' end || root::text from pg_class where oid = root);

-- Locks a table in attempts that grow, so that it gets past a steady writer, and that stay under a second, since other
-- queries queue behind each.
create or replace function rowcast._lock_table(root regclass, mode text, attempts integer)
returns void
language plpgsql set lock_timeout = '150ms' as $$
declare
    target constant text := rowcast._only(root);
    patience constant text[] := '{150ms,300ms,600ms,800ms}'::text[];
begin
    -- A table that is no longer the installer's can only be unpublished, which takes no lock of ours.
    if not has_table_privilege(root, 'update, delete, truncate') then
        return;
    end if;
    for attempt in 1..attempts loop
        begin
            -- Waiting for this lock blocks no reads or writes, and lasts long enough to make autovacuum yield.
            perform set_config('lock_timeout', case attempt when 2 then '1500ms' else '150ms' end, true);
            execute format('lock table %s in share update exclusive mode', target);
            perform set_config('lock_timeout', patience[least(attempt, cardinality(patience))], true);
            execute format('lock table %s in %s mode', target, mode);
            return;
        exception when lock_not_available then
            perform pg_sleep(0.25) where attempt < attempts;
        end;
    end loop;
    perform rowcast._refuse(
        format('cannot lock %s, which is held by %s', root, coalesce(
            (
                select format('process %s (%s)', l.pid, concat_ws(
                    ', ', a.usename, nullif(a.application_name, ''), a.state,
                    'in a transaction since ' || date_trunc('second', a.xact_start)
                ))
                from pg_locks l
                join pg_stat_activity a using (pid)
                where l.relation in (select t.relation from rowcast._tree(root) t)
                    and l.granted
                    and l.pid <> pg_backend_pid()
                    and a.datname = current_database()
                order by a.xact_start
                limit 1
            ),
            'other transactions'
        )),
        'Try again when that transaction has ended.',
        'lock_not_available'
    );
end $$;

-- A publication takes a table's partitions with it, but not those that come to inherit from it.
create or replace function rowcast._inheritor_changes(entity rowcast._entities, publish boolean)
returns table (relation regclass, joins boolean)
language plpgsql stable rows 2 as $$
begin
    if not exists (select from pg_class where oid = entity.relation and relhassubclass and relkind = 'r')
        and not exists (select from rowcast._inheritors where entity_id = entity.id)
    then
        return;
    end if;
    return query
    select coalesce(wanted.relation, had.relation), wanted.relation is not null
    from (select t.relation from rowcast._tree(entity.relation) t where is_inheritor and publish) wanted
    full join (select i.relation from rowcast._inheritors i where entity_id = entity.id) had using (relation)
    where wanted.relation is null
       or had.relation is null
       or not exists (select from rowcast._memberships m where m.relation = had.relation and not filtered);
end $$;

create or replace function rowcast._change_inheritor(target bigint, inheritor regclass, joins boolean)
returns void
language plpgsql as $$
begin
    if exists (select from rowcast._memberships where relation = inheritor) then
        execute format('alter publication rowcast drop table only %s', inheritor);
    end if;
    delete from rowcast._inheritors where relation = inheritor;
    if joins then
        execute format('alter publication rowcast add table only %s', inheritor);
        insert into rowcast._inheritors values (inheritor, target);
        -- Its changes may have gone unread.
        delete from rowcast._members where (entity_id, relation) = (target, inheritor);
    end if;
end $$;

create or replace function rowcast._plan(
    entity rowcast._entities,
    out publish boolean,
    out use_full boolean,
    out gap text,
    out gap_message text,
    out work boolean)
language plpgsql stable as $$
declare
    present constant boolean := exists (select from pg_class where oid = entity.relation);
    active constant boolean := rowcast._is_active(entity.id);
    member rowcast._own_memberships;
    obstacles record;
    host regclass;
    ancestors constant oid[] := array_remove(rowcast._lineage(entity.relation), entity.relation::oid);
begin
    if entity.business or rowcast._is_view(entity.id) then
        work := false;
        return;
    end if;
    select * into member from rowcast._own_memberships where relation = entity.relation;
    publish := present and (rowcast._is_in_use(entity.id) or rowcast._feeds_view(entity));
    use_full := false;
    if publish then
        obstacles := rowcast._obstacles(entity.relation);
        use_full := entity.old_row = 'full' and obstacles.to_full is null;
        host := (select min(relation::oid) from rowcast._memberships where relation::oid = any (ancestors));
        if not use_full and obstacles.to_key is not null then
            publish := false;
            select 'table_unpublished', format(
                'rowcast stopped reading %s so that its writes keep working: %s',
                entity.name, concat_ws(', and ', obstacles.to_key, obstacles.to_full)
            )
            into gap, gap_message;
        elsif host is not null then
            select false, false, 'table_unpublished', format(
                'the table of %s became a partition of %s, whose events now carry its rows',
                entity.name, host
            )
            into publish, use_full, gap, gap_message;
        elsif entity.membership is not null and member.oid is distinct from entity.membership then
            select 'table_unpublished', format('the table of %s was taken out of the publication', entity.name)
            into gap, gap_message;
        end if;
    end if;
    if rowcast._replacement(entity) is not null then
        select
            'table_replaced',
            format('%s is no longer the table that %s reads', rowcast._replacement(entity), entity.name)
        into gap, gap_message;
    end if;
    if not active or exists (select from rowcast._gaps where code = gap and entity_id = entity.id) then
        gap := null;
    end if;
    work := gap is not null
        or publish <> (member.oid is not null)
        or member.oid is distinct from entity.membership
        or (not present and entity.relation is not null)
        or entity.unrepaired is not null
        or exists (select from rowcast._new_name(entity))
        or exists (select from rowcast._identity_changes(entity, use_full))
        or exists (select from rowcast._inheritor_changes(entity, publish));
end $$;

create or replace function rowcast._reconcile(target bigint, lock_attempts integer)
returns void
language plpgsql as $$
declare
    entity rowcast._entities;
    plan record;
    member rowcast._own_memberships;
    stays boolean;
    changes_identity boolean;
begin
    select * into entity from rowcast._entities where id = target;
    if rowcast._is_postponed(target) then
        return;
    elsif rowcast._is_view(target) then
        perform rowcast._reconcile_view(target, lock_attempts);
        return;
    elsif not (rowcast._plan(entity)).work then
        return;
    end if;
    select * into entity from rowcast._entities where id = target for no key update;
    plan := rowcast._plan(entity);
    select * into member from rowcast._own_memberships where relation = entity.relation;
    stays := plan.publish and member.filtered is false;
    changes_identity := exists (
        select from rowcast._identity_changes(entity, plan.use_full) c where c.relation = entity.relation
    );
    -- Without at least SHARE, a transaction that spans the change would decode differently on replay.
    if changes_identity and exists (select from pg_class where oid = entity.relation) then
        perform rowcast._lock_table(entity.relation, 'access exclusive', lock_attempts);
    elsif not stays and (plan.publish or member.oid is not null) then
        perform rowcast._lock_table(entity.relation, 'share', lock_attempts);
    end if;
    perform rowcast._lock_table(c.relation, 'access exclusive', 1)
    from rowcast._identity_changes(entity, plan.use_full) c
    join pg_class on pg_class.oid = c.relation;
    perform rowcast._lock_table(c.relation, 'share', 1)
    from rowcast._inheritor_changes(entity, plan.publish) c
    join pg_class on pg_class.oid = c.relation;
    -- The table may have changed while its lock was awaited.
    if rowcast._plan(entity) is distinct from plan then
        perform rowcast._reconcile(target, lock_attempts);
        return;
    end if;
    perform set_config('rowcast.reconciling', 'on', true);
    if member.oid is not null and not stays then
        execute format('alter publication rowcast drop table only %s', entity.relation);
    end if;
    perform rowcast._change_identity(target, c.relation, c.to_full)
    from rowcast._identity_changes(entity, plan.use_full) c;
    perform rowcast._change_inheritor(target, c.relation, c.joins)
    from rowcast._inheritor_changes(entity, plan.publish) c;
    if plan.publish and not stays then
        execute format('alter publication rowcast add table only %s', entity.relation);
    end if;
    perform set_config('rowcast.reconciling', '', true);
    update rowcast._entities e
    set membership = (select oid from rowcast._own_memberships m where m.relation = e.relation), unrepaired = null
    where id = target;
    perform rowcast._note_names(target);
    insert into rowcast._gaps (code, entity_id, message)
    select plan.gap, target, plan.gap_message
    where plan.gap is not null;
end $$;
