-- What the DDL guard does inside the DDL's own transaction. Its cost follows what the command touched: a partition
-- that comes, goes or changes is repaired without a look at the others.

-- Returns false if the partition changes what is right for the whole table.
create or replace function rowcast._repair_partition(entity rowcast._entities, part oid)
returns boolean
language plpgsql as $$
declare
    is_member constant boolean := entity.relation = any (rowcast._lineage(part));
    use_full constant boolean := entity.old_row = 'full';
    obstacles constant record := rowcast._obstacles(part);
    cause text;
begin
    if is_member and (case when use_full then obstacles.to_full else obstacles.to_key end) is not null then
        return false;
    end if;
    perform set_config('rowcast.reconciling', 'on', true);
    perform rowcast._change_identity(entity.id, t.relation, is_member)
    from rowcast._tree(part) t
    where case
        when is_member then use_full and t.identity <> 'f' and t.may_alter
        else exists (select from rowcast._identities i where (i.relation, i.entity_id) = (t.relation, entity.id)) end;
    perform set_config('rowcast.reconciling', '', true);
    begin
        cause := rowcast._note_members(entity, part);
        if cause is not null then
            perform rowcast._signal_altered(entity, null, '{}', cause);
        end if;
    exception when lock_not_available then
        -- The daemon's check tells it.
        null;
    end;
    return true;
end $$;

create or replace function rowcast._repair_partitions(entity rowcast._entities, parts oid[])
returns boolean
language plpgsql as $$
begin
    return parts <> '{}'
        and entity.membership is not null
        and entity.unrepaired is null
        and entity.relation <> all (parts)
        and exists (select from rowcast._members where (entity_id, relation) = (entity.id, entity.relation::oid))
        and exists (
            select
            from pg_class
            where oid = entity.relation and relkind = 'p' and (entity.old_row = 'key' or relreplident = 'f'))
        and (select every(rowcast._repair_partition(entity, part)) from unnest(parts) part);
exception when lock_not_available then
    return false;
end $$;

-- A command names the tables that it makes or alters, and locks those that it drops or drops something from.
create or replace function rowcast._touched_by_ddl(tag text)
returns oid[]
language plpgsql stable as $$
declare
    touched oid[] := array(
        select coalesce((select indrelid from pg_index where indexrelid = objid), objid)
        from pg_event_trigger_ddl_commands()
        where classid = 'pg_class'::regclass and schema_name !~ '^pg_temp');
begin
    if tag ~ '^DROP |^ALTER (TYPE|DOMAIN|EXTENSION)$|PUBLICATION$' then
        touched := touched || array(
            select relation
            from pg_locks
            where pid = pg_backend_pid()
              and relation >= 16384
              and mode in ('AccessExclusiveLock', 'ShareUpdateExclusiveLock'));
    end if;
    -- These can also affect tables that they do not lock.
    if tag ~ 'PUBLICATION$' then
        touched := touched || array(
            select attrelid from pg_attribute where attgenerated = 's'
            union
            select prrelid from pg_publication_rel where prattrs is not null);
    elsif tag ~ '^ALTER (TYPE|DOMAIN|EXTENSION)$' then
        touched := touched || array(select relation from rowcast._table_states where columns @? '$.*.parts');
    elsif tag = 'ALTER SCHEMA' then
        touched := touched || array(
            select c.oid from pg_event_trigger_ddl_commands() join pg_class c on relnamespace = objid);
    elsif tag ~ 'SUBSCRIPTION$' then
        touched := touched || array(select relation::oid from rowcast._identities where identity = 'i');
    end if;
    if tag ~ '(PUBLICATION|SUBSCRIPTION)$' then
        touched := touched || array(
            select c.oid
            from rowcast._entities
            join pg_class c on c.oid = relation
            where old_row = 'full' and relreplident <> 'f' and rowcast._is_active(id));
    end if;
    return touched;
end $$;

-- The partitions that the command attached, detached or dropped, if that is what it did.
create or replace function rowcast._moved_partitions(tag text, touched oid[])
returns oid[]
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
begin
    if tag = 'DROP TABLE' then
        return array(
            select relation
            from rowcast._members
            where relation = any (touched) and not exists (select from pg_class where oid = relation));
    elsif tag = 'ALTER TABLE' then
        return array(
            select coalesce(now.inhrelid, known.relation)
            from (
                select inhrelid
                from pg_inherits
                where inhparent = any (array(select relation from rowcast._members where relation = any (touched)))) now
            full join (select relation from rowcast._members where parent = any (touched)) known
                on known.relation = now.inhrelid
            where now.inhrelid is null
               or known.relation is null
                  and (select relispartition and relkind <> 'f' from pg_class where oid = now.inhrelid));
    end if;
    return '{}'::oid[];
end $$;

create or replace function rowcast._repair_after_ddl(tag text)
returns void
language plpgsql set plan_cache_mode = force_generic_plan as $$
declare
    touched constant oid[] := rowcast._touched_by_ddl(tag);
    moved oid[];
    related oid[];
    entity rowcast._entities;
    repaired bigint[] := '{}'::bigint[];
    -- Those that may join a pattern.
    unserved oid[];
begin
    if touched = '{}' then
        return;
    end if;
    moved := rowcast._moved_partitions(tag, touched);
    if exists (select from rowcast._patterns) then
        unserved := touched || moved || rowcast._leave_patterns(touched || moved);
    end if;
    related := touched || moved || rowcast._ancestors(touched)
        || rowcast._descendants(coalesce(nullif(moved, '{}'), touched));
    for entity in
        select * from rowcast._entities where relation = any (related::regclass[])
        union
        select e.*
        from rowcast._inheritors i
        join rowcast._entities e on e.id = i.entity_id
        where i.relation = any (touched::regclass[])
        union
        select *
        from rowcast._entities
        where table_names && array(select relname from pg_class where oid = any (touched))
    loop
        continue when entity.relation = any (related)
            and rowcast._repair_partitions(entity, coalesce(nullif(moved, '{}'), touched));
        exit when exists (select from rowcast._stream_gaps where code in ('copy', 'publication_changed'));
        perform rowcast._repair(entity.id, 3);
        repaired := repaired || entity.id;
    end loop;
    perform rowcast._repair(v.entity_id, 3)
    from rowcast._views v
    where v.entity_id <> all (repaired)
      and (rowcast._oids(v.analysis -> 'views') && touched
           or exists (select from rowcast._view_sources where entity_id = v.entity_id and source_id = any (repaired)))
      and not exists (select from rowcast._stream_gaps where code in ('copy', 'publication_changed'));
    if unserved is not null then
        perform rowcast._join_patterns(
            unserved, case when tag in ('CREATE TABLE AS', 'SELECT INTO') then 'new' else 'later' end);
    end if;
end $$;
