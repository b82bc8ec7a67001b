-- Works out from the catalogs whether publishing a table would make its UPDATEs and DELETEs fail.
-- EXPLAIN would say the same, but planning evaluates the table owner's functions with the installer's rights.
-- Nothing here locks a table.

-- A table's changes belong to one entity: its own if that is in use, else the first above it that took it.
-- One that cannot be published as its parent is stays out, or it would take the parent out with it.
create or replace function rowcast._follows_parent(root regclass, inheritor pg_class)
returns boolean
language plpgsql stable as $$
declare
    is_full constant boolean := (select old_row from rowcast._entities where relation = root) is distinct from 'key'
        and coalesce(rowcast._full_obstacle(root), rowcast._subscription_obstacle(root)) is null;
begin
    return inheritor.relpersistence = 'p'
        and case
            when is_full then rowcast._full_obstacle(inheritor.oid) is null
                and rowcast._subscription_obstacle(inheritor.oid) is null
            else (rowcast._own_identity(inheritor.oid)).usable end
        and not exists (
            select
            from rowcast._entities e
            where e.relation = inheritor.oid
              and (exists (select from rowcast._activations where entity_id = e.id and active)
                   or exists (select from rowcast._tails where entity_id = e.id)))
        and coalesce(
            (select e.relation = root
             from rowcast._inheritors i
             join rowcast._entities e on e.id = i.entity_id
             where i.relation = inheritor.oid),
            pg_has_role(inheritor.relowner, 'usage'));
end $$;

-- A table, its partitions and the tables that inherit from it.
create or replace function rowcast._tree(root regclass)
returns table (relation regclass, identity "char", is_leaf boolean, is_inheritor boolean, may_alter boolean)
language sql stable rows 2 as $$
    with recursive tree (oid) as (
        select root::oid
        union
        select inhrelid
        from tree
        join pg_inherits on inhparent = tree.oid
        where (select relispartition or rowcast._follows_parent(root, c) from pg_class c where oid = inhrelid)
    )
    select c.oid, c.relreplident, c.relkind = 'r', c.oid <> root and not c.relispartition,
           pg_has_role(c.relowner, 'usage')
    from tree, lateral (select * from pg_class where oid = tree.oid offset 0) c
    where c.relkind in ('r', 'p')
$$;

-- The tables that a table is a partition of or inherits from, at any distance.
create or replace function rowcast._ancestors(relations oid[])
returns oid[]
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
declare
    ancestors oid[] := '{}'::oid[];
begin
    while relations <> '{}' loop
        relations := array(
            select distinct inhparent
            from unnest(relations) child, lateral (select * from pg_inherits where inhrelid = child offset 0) i);
        ancestors := ancestors || relations;
    end loop;
    return ancestors;
end $$;

-- The partitions of these tables, and the tables that inherit from them, at any distance.
create or replace function rowcast._descendants(relations oid[])
returns oid[]
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
begin
    return array(
        with recursive below (oid) as (
            select unnest(relations)
            union
            select inhrelid from below, lateral (select * from pg_inherits where inhparent = below.oid offset 0) i)
        select oid from below where oid <> all (relations));
end $$;

-- The publications besides rowcast's that need a replica identity on the table.
create or replace function rowcast._other_publications(leaf regclass)
returns table (name name, has_column_list boolean, omits_generated boolean, edition text)
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
declare
    lineage constant oid[] := rowcast._lineage(leaf);
begin
    return query
    select p.pubname, r.prattrs is not null, to_jsonb(p) ->> 'pubgencols' = 'n', concat(p.oid, '/', p.xmin, '/', r.oid)
    from pg_publication p
    left join pg_publication_rel r on r.prpubid = p.oid and r.prrelid = any (lineage)
    where p.pubname <> 'rowcast'
        and (p.pubupdate or p.pubdelete)
        and (p.puballtables or r.oid is not null or exists (
            select
            from pg_publication_namespace n
            join pg_class c on c.relnamespace = n.pnnspid
            where n.pnpubid = p.oid and c.oid = any (lineage)
        ));
end $$;

-- The publications that send the table elsewhere, and the slots that may read them.
create or replace function rowcast._other_readers(leaf regclass)
returns text[]
language plpgsql stable as $$
declare
    publications constant text[] := array(select edition from rowcast._other_publications(leaf));
begin
    if publications = '{}' then
        return publications;
    end if;
    return publications || array(
        select slot_name::text
        from pg_replication_slots
        where database = current_database() and not temporary and slot_name !~ '^(rowcast_|pg_\d+_sync_)');
end $$;

-- A subscription finds the rows that it changes by the table's identity index, or else by its primary key.
create or replace function rowcast._subscription_obstacle(leaf regclass)
returns text
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
begin
    return (
        select format('a subscription finds the rows of %s by its replica identity index', leaf)
        from pg_class c
        left join rowcast._identities saved on saved.relation = leaf and c.relreplident = 'f'
        where c.oid = leaf
          and coalesce(saved.identity, c.relreplident) = 'i'
          and exists (select from pg_subscription_rel where srrelid = any (rowcast._lineage(leaf)))
          and not exists (
              select
              from pg_index
              where indrelid = leaf and indisprimary and (indisreplident or indexrelid = saved.index)));
end $$;

-- Why REPLICA IDENTITY FULL would break writes to a published table. Null if it would not.
create or replace function rowcast._full_obstacle(leaf regclass)
returns text
language plpgsql stable as $$
begin
    return (
        select format('%s has the virtual generated column %I', leaf, attname)
        from pg_attribute
        where attrelid = leaf and attgenerated = 'v' and not attisdropped
        union all
        select format(
            'publication %I %s %s',
            name,
            case when has_column_list then 'has a column list for' else 'omits the generated columns of' end,
            leaf
        )
        from rowcast._other_publications(leaf)
        where has_column_list
            or (omits_generated and exists (
                select from pg_attribute where attrelid = leaf and attgenerated = 's' and not attisdropped
            ))
        limit 1
    );
end $$;

-- The replica identity that a table has when rowcast leaves it alone, and whether it can identify a row.
create or replace function rowcast._own_identity(
    leaf regclass,
    out identity "char",
    out index regclass,
    out usable boolean)
language plpgsql stable as $$
begin
    select
        coalesce(saved.identity, c.relreplident),
        (
            select indexrelid
            from pg_index i
            join pg_class named on named.oid = indexrelid
            where indrelid = leaf
                and indisunique
                and indisvalid
                and (indisreplident or indexrelid = saved.index or named.relname = saved.index_name)
            order by indexrelid = saved.index desc
            limit 1
        )
    into identity, index
    from pg_class c
    left join rowcast._identities saved on saved.relation = leaf and c.relreplident = 'f'
    where c.oid = leaf;
    usable := case identity
        when 'f' then rowcast._full_obstacle(leaf) is null
        when 'd' then exists (
            select from pg_index where indrelid = leaf and indisprimary and indimmediate and indisvalid
        )
        when 'i' then index is not null
        else false
    end;
end $$;

create or replace function rowcast._key_columns(root regclass)
returns name[]
language plpgsql stable as $$
begin
    if (select relkind from pg_class where oid = root) = 'v' then
        return (
            select key
            from rowcast._views
            join rowcast._entities e on e.id = entity_id
            where e.relation = _key_columns.root);
    end if;
    return array(
        select attname
        from (
            select indkey, indnkeyatts
            from pg_index
            where indrelid = root and (indisprimary or indexrelid = (rowcast._own_identity(root)).index)
            order by indisprimary desc
            limit 1
        ) i, unnest(i.indkey) with ordinality k (attnum, position)
        join pg_attribute a on a.attrelid = root and a.attnum = k.attnum
        where k.position <= i.indnkeyatts
        order by k.position
    );
end $$;

-- Why a table cannot have full old rows, and why it cannot be published without them. Null where it can.
create or replace function rowcast._obstacles(root regclass, out to_full text, out to_key text)
language plpgsql stable as $$
begin
    select
        min(coalesce(
            rowcast._full_obstacle(relation),
            rowcast._subscription_obstacle(relation),
            case when not (may_alter or own.usable or t.identity = 'f') then format(
                '%s belongs to a role that %I does not inherit from', relation, current_user) end)),
        min(case
            when own.usable then null
            when own.identity = 'f' then format('%s has REPLICA IDENTITY FULL of its own', relation)
            else format('%s has no key that can serve as its replica identity', relation)
        end)
    into to_full, to_key
    from rowcast._tree(root) t, rowcast._own_identity(relation) own
    where is_leaf;
end $$;

-- The tables whose replica identity must change: to FULL, or back to their own.
create or replace function rowcast._identity_changes(entity rowcast._entities, use_full boolean)
returns table (relation regclass, to_full boolean)
language plpgsql stable rows 2 as $$
begin
    return query
    with wanted as (select * from rowcast._tree(entity.relation) where use_full)
    select w.relation, true from wanted w where w.identity <> 'f' and w.may_alter
    union all
    select saved.relation, false
    from rowcast._identities saved
    where saved.entity_id = entity.id and saved.relation not in (select w.relation from wanted w);
end $$;

-- Remembers a table's identity, and returns the statement that replaces it with FULL.
create or replace function rowcast._note_identity(entity_id bigint, leaf regclass)
returns text
language plpgsql as $$
declare
    own constant record := rowcast._own_identity(leaf);
begin
    delete from rowcast._identities where relation = leaf;
    insert into rowcast._identities
    values (leaf, entity_id, own.identity, own.index, (select relname from pg_class where oid = own.index),
            rowcast._other_readers(leaf));
    return format('alter table only %s replica identity full', leaf);
end $$;

create or replace function rowcast._change_identity(entity_id bigint, leaf regclass, to_full boolean)
returns void
language plpgsql as $$
begin
    if to_full then
        execute rowcast._note_identity(entity_id, leaf);
    else
        perform rowcast._restore_identity(leaf);
    end if;
end $$;

create or replace function rowcast._restore_identity(leaf regclass)
returns void
language plpgsql as $$
declare
    own constant record := rowcast._own_identity(leaf);
    readers constant text[] := rowcast._other_readers(leaf);
    index_name constant name := (select relname from pg_class where oid = own.index);
    obstacle constant text := coalesce(rowcast._full_obstacle(leaf), rowcast._subscription_obstacle(leaf));
    saved rowcast._identities;
    restoring text;
begin
    delete from rowcast._identities where relation = leaf returning * into saved;
    if not exists (select from pg_class where oid = leaf and relreplident = 'f' and pg_has_role(relowner, 'usage')) then
        return;
    end if;
    restoring := format('ALTER TABLE ONLY %s REPLICA IDENTITY %s', leaf, case
        when own.identity = 'i' and own.usable then format('USING INDEX %I', index_name)
        when own.identity = 'n' then 'NOTHING'
        else 'DEFAULT'
    end);
    -- Whoever came meanwhile may rely on FULL: for a row filter, or for a copy that has no key.
    if readers = '{}' or own.usable and readers <@ saved.other_readers or obstacle is not null then
        execute restoring;
    else
        raise warning '% keeps REPLICA IDENTITY FULL, which another publication may have come to rely on', leaf
            using hint = format('If it does not, run: %s;', restoring);
    end if;
end $$;

-- The columns that PostgreSQL sends with a change.
create or replace function rowcast._streamed_columns(relation regclass)
returns setof pg_attribute
language plpgsql stable as $$
begin
    return query
    select *
    from pg_attribute
    where attrelid = relation
        and attnum > 0
        and not attisdropped
        and (attgenerated = '' or attgenerated = 's' and current_setting('server_version_num')::int >= 180000)
    order by attnum;
end $$;
