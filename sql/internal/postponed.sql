-- Publishing many tables in one transaction. Each stays locked until the commit, so all that needs no such lock is done
-- first.

-- Returns false if that was so already, and so is someone else's to end.
create or replace function rowcast._postpone_publishing()
returns boolean
language plpgsql as $$
begin
    perform set_config('rowcast.applying', '0', true)
    where nullif(current_setting('rowcast.applying', true), '') is null;
    return found;
end $$;

-- Notes the entity for _publish_postponed, if that is to come.
create or replace function rowcast._is_postponed(target bigint)
returns boolean
language plpgsql as $$
declare
    postponed constant text := nullif(current_setting('rowcast.applying', true), '');
begin
    if postponed not like '%,' || target then
        perform set_config('rowcast.applying', postponed || ',' || target, true);
    end if;
    return postponed is not null;
end $$;

-- Whether it is enough to add the entity's table to the publication, with a full identity if it lacks one. If so, a
-- lock that holds up no reader or writer keeps it so.
create or replace function rowcast._is_simply_published(entity rowcast._entities, attempts integer)
returns boolean
language plpgsql as $$
declare
    plan record;
begin
    if entity.membership is not null or entity.old_row <> 'full' or not rowcast._is_active(entity.id) or not exists (
        select from pg_class where oid = entity.relation and relkind = 'r' and not (relhassubclass or relispartition))
    then
        return false;
    end if;
    perform rowcast._lock_table(entity.relation, 'share update exclusive', attempts);
    plan := rowcast._plan(entity);
    return plan.publish and plan.use_full and plan.gap is null
        and not exists (select from pg_inherits where inhrelid = entity.relation)
        and not exists (select from pg_inherits where inhparent = entity.relation)
        and not exists (select from rowcast._memberships where relation = entity.relation)
        and not exists (select from rowcast._identities where relation = entity.relation);
end $$;

-- All locks or none. A writer may hold one table while it waits for another, so a busy one is locked first next time.
create or replace function rowcast._lock_together(tables regclass[], attempts integer)
returns void
language plpgsql set lock_timeout = '150ms' as $$
declare
    began timestamptz;
    locking regclass;
begin
    for attempt in 1..2 * attempts - 2 loop
        begin
            began := clock_timestamp();
            foreach locking in array tables loop
                execute format('lock table only %s in %s mode', locking, rowcast._publishing_lock(locking));
                if clock_timestamp() > began + interval '400 ms' then
                    raise lock_not_available;
                end if;
            end loop;
            return;
        exception when lock_not_available then
            tables := locking || array_remove(tables, locking);
            perform pg_sleep(0.05);
        end;
    end loop;
    perform rowcast._lock_table(
        relation, rowcast._publishing_lock(relation), case place when 1 then attempts else 1 end)
    from unnest(tables) with ordinality given (relation, place);
end $$;

create or replace function rowcast._publishing_lock(relation regclass)
returns text
language sql stable
return (
    select case when c.relreplident = 'f' or e.old_row <> 'full' then 'share' else 'access exclusive' end
    from pg_class c
    left join rowcast._entities e on e.relation = c.oid
    where c.oid = _publishing_lock.relation);

create or replace function rowcast._publish_together(entities bigint[], attempts integer)
returns void
language plpgsql as $$
declare
    tables constant regclass[] := array(select relation from rowcast._entities where id = any (entities) order by id);
    statements text;
begin
    select concat(
        string_agg(rowcast._note_identity(id, relation), '; ') filter (where relreplident <> 'f') || '; ',
        'alter publication rowcast add table ', string_agg('only ' || relation, ', '))
    into statements
    from rowcast._entities
    join pg_class on pg_class.oid = relation
    where id = any (entities);
    perform rowcast._lock_together(tables, attempts), set_config('rowcast.reconciling', 'on', true);
    execute statements;
    perform set_config('rowcast.reconciling', '', true);
    update rowcast._entities e
    set membership = m.oid, unrepaired = null
    from rowcast._memberships m
    where m.relation = e.relation and e.id in (select unnest(entities));
end $$;

-- Only the first lock is waited for at length, since the others would be held meanwhile.
create or replace function rowcast._publish_postponed(attempts integer default 6)
returns void
language plpgsql as $$
declare
    postponed constant bigint[] := string_to_array(current_setting('rowcast.applying'), ',')::bigint[];
    simple bigint[];
    joining regclass[];
    entity rowcast._entities;
    takes_lock boolean;
begin
    perform set_config('rowcast.applying', '', true);
    simple := array(
        select id
        from (select e, id from rowcast._entities e where id = any (postponed) order by id offset 0) chosen
        where rowcast._is_simply_published(e, attempts));
    perform rowcast._switch(id) from unnest(simple) id;
    -- The loop would lock these one by one, and never get past writers that take them in another order.
    joining := array(
        select relation
        from (select e, e.* from rowcast._entities e where id = any (postponed) and id <> all (simple) offset 0) chosen
        where membership is null and rowcast._is_active(id) and (rowcast._plan(e)).publish
            and has_table_privilege(relation, 'update, delete, truncate'));
    perform rowcast._lock_together(
        joining || array(select relation from rowcast._entities where id = any (simple)), attempts)
    where joining <> '{}' and cardinality(joining) + cardinality(simple) > 1;
    for entity in select * from rowcast._entities where id = any (postponed) and id <> all (simple) order by id loop
        takes_lock := (rowcast._plan(entity)).work or rowcast._is_view(entity.id);
        begin
            perform rowcast._put_in_order(entity.id, attempts);
            perform rowcast._require_followed(entity.id) where rowcast._is_active(entity.id);
        exception when lock_not_available then
            -- As in _withdraw, the daemon takes it out of the publication later.
            if rowcast._is_active(entity.id) then
                raise;
            end if;
        end;
        attempts := case when takes_lock then 1 else attempts end;
    end loop;
    -- A view may have published some of them as its sources.
    simple := array(select id from rowcast._entities where id = any (simple) and membership is null);
    perform rowcast._publish_together(simple, attempts) where simple <> '{}';
end $$;
