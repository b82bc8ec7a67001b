-- Continuing where the reader of another slot stopped. src/capture/take_over.rs has the argument.
--
-- The daemon reads a copy of that slot, so the slot itself is never moved. A copy is not undone by a rollback, so
-- whoever makes or drops one holds the lock of _take_overs, and one that no unread take-over names is dropped.

create or replace function rowcast._slot_copy(target bigint)
returns name
language sql stable
return (select format('rowcast_take_over_%s_%s', database_oid, target) from rowcast._checkpoint);

create or replace view rowcast._slot_copies as
select s.slot_name, s.active, p.id as endpoint_id
from pg_replication_slots s
join rowcast._endpoints p on s.slot_name = rowcast._slot_copy(p.id)
where s.database = current_database() and s.slot_name ^@ 'rowcast_take_over_';

create or replace function rowcast._other_publication(given name)
returns pg_publication
language plpgsql stable as $$
declare
    others constant text[] := array(select pubname from pg_publication where pubname <> 'rowcast' order by 1);
    wanted constant name := coalesce(given, case when cardinality(others) = 1 then others[1] end, 'dbz_publication');
begin
    if wanted <> all (others) then
        perform rowcast._refuse(
            format('there is no publication %I of another reader', wanted),
            coalesce(
                'Give --publication with one of: ' || nullif(array_to_string(others, ', '), ''),
                'Create one for its tables, and let the reader go on for some minutes.'),
            'undefined_object');
    end if;
    return (select p from pg_publication p where pubname = wanted);
end $$;

-- The endpoint's tables, each with the relations under which the publication has its changes.
create or replace function rowcast._taken_tables(target bigint, publication name)
returns table (entity rowcast._entities, published oid[])
language sql stable as $$
    with published as materialized (
        select format('%I.%I', schemaname, tablename)::regclass::oid as relation
        from pg_publication_tables
        where pubname = publication)
    select e, array_agg(published.relation) filter (where published.relation is not null)
    from rowcast._entities e
    join pg_class c on c.oid = e.relation and relkind in ('r', 'p')
    cross join lateral (select c.oid union select relid from pg_partition_tree(c.oid)) parts (relation)
    left join published on published.relation = parts.relation
    where e.id in (select entity_id from rowcast._activations where endpoint_id = target and active)
    group by e.id
$$;

create or replace function rowcast._check_take_over(slot name, endpoint rowcast._endpoints, publication pg_publication)
returns void
language plpgsql stable as $$
begin
    perform rowcast._require_slot();
    perform rowcast._refuse(cause, remedy, 'object_not_in_prerequisite_state')
    from (select) always
    left join pg_replication_slots s on s.slot_name = slot and s.database = current_database()
    cross join lateral (values
        (1, s.slot_name is null or slot = (select c.slot from rowcast._checkpoint c),
         format('this database has no slot %I of another reader', slot),
         'pg_replication_slots lists them.'),
        (2, endpoint.options ->> 'take_over' is distinct from slot,
         format('endpoint %s does not wait for the slot %I, and would get events twice', endpoint.name, slot),
         format('Add an endpoint with the option take_over=%s.', slot)),
        (3, s.wal_status = 'lost' or s.restart_lsn is null,
         format('PostgreSQL has removed WAL that the slot %I needs', slot),
         'Clear the endpoint''s option take_over, and run a backfill.'),
        (4, s.plugin <> 'pgoutput' and age(
                (select xmin from pg_publication where oid = publication.oid)) <= age(s.catalog_xmin),
         format('the publication %I is newer than what the slot %I has yet to give', publication.pubname, slot),
         'Let its reader go on for some minutes.'),
        (5, not exists (select from rowcast._activations where endpoint_id = endpoint.id and active),
         format('nothing is activated for endpoint %s', endpoint.name),
         'Activate the tables that the other reader sends; rowcast import prints them.'),
        (6, not exists (select from rowcast._running_daemon),
         'the daemon is not running',
         'Start it first: systemctl start rowcast, or rowcast run'),
        (7, exists (select from rowcast._endpoint_states where name = endpoint.name and state = 'failing'),
         format('endpoint %s is failing', endpoint.name),
         'Mend that first. rowcast status says why.'),
        (8, (select count(*) from pg_replication_slots) >= current_setting('max_replication_slots')::integer,
         'there is no room for a copy of the slot',
         'Drop a slot that nothing uses, or raise max_replication_slots.')
    ) checks (rank, failed, cause, remedy)
    where failed
    order by rank
    limit 1;
end $$;

-- Its stage, the process that reads the slot, and what the user should know. Refuses what could not be taken over.
create or replace function rowcast._take_over_state(caller regrole, slot name, endpoint text, publication name)
returns jsonb
language plpgsql stable as $$
#variable_conflict use_variable
declare
    target constant rowcast._endpoints := (
        select p from rowcast._endpoints p where id = (select rowcast._endpoint_id(caller, endpoint)));
    last rowcast._take_overs;
    other pg_publication;
begin
    select * into last from rowcast._take_overs t where t.endpoint_id = target.id;
    if not last.is_read or last.is_read and target.id in (select endpoint_id from rowcast._slot_copies) then
        return '{"stage": "reading", "notes": []}'::jsonb;
    elsif last.slot = slot and last.failure is null then
        return '{"stage": "done", "notes": []}'::jsonb || jsonb_build_object(
            'awaited_by', (select min(p.name) from rowcast._awaiting_endpoints p where p.slot = slot));
    end if;
    other := rowcast._other_publication(publication);
    perform rowcast._check_take_over(slot, target, other);
    return jsonb_build_object(
        'stage', 'awaited',
        'reader', (select active_pid from pg_replication_slots where slot_name = slot),
        'notes', array(
            select format(
                'The slot %s could not be read: %s. It has not moved, so mend that and run this again.',
                last.slot, last.failure)
            where last.failure is not null
            union all
            select format(
                'The publication %I is FOR ALL TABLES. Drop it when nothing reads it any more.', other.pubname)
            where other.puballtables
            union all
            select format(
                'The publication %I lacks %s, so only later changes of that are sent.',
                other.pubname, string_agg((entity).name, ', '))
            from rowcast._taken_tables(target.id, other.pubname)
            where published is null
            having count(*) > 0));
end $$;

-- Returns the place from which the daemon goes on.
create or replace function rowcast._take_over(caller regrole, slot name, endpoint text, publication name)
returns pg_lsn
language plpgsql as $$
#variable_conflict use_variable
declare
    target constant bigint := rowcast._endpoint_id(caller, endpoint);
    state jsonb;
    copy pg_replication_slots;
begin
    -- A slot cannot be made after a write, and a stronger lock would count as one.
    lock table rowcast._take_overs in share update exclusive mode;
    state := rowcast._take_over_state(caller, slot, endpoint, publication);
    if state ->> 'stage' <> 'awaited' or state -> 'reader' <> 'null' then
        perform rowcast._refuse(format('the slot %I is being read', slot), 'Run this again.', 'object_in_use');
    end if;
    publication := (rowcast._other_publication(publication)).pubname;
    perform pg_drop_replication_slot(slot_name) from rowcast._slot_copies where endpoint_id = target;
    perform pg_copy_logical_replication_slot(slot, rowcast._slot_copy(target), false, 'pgoutput');
    select * into copy from pg_replication_slots where slot_name = rowcast._slot_copy(target);

    perform rowcast._lock_routing();
    delete from rowcast._take_overs where endpoint_id = target;
    insert into rowcast._take_overs values (target, slot);
    delete from rowcast._gaps
    where code = 'take_over_failed'
      and entity_id in (select entity_id from rowcast._activations where endpoint_id = target);
    perform rowcast._audit(caller, 'take_over', jsonb_build_object('slot', slot, 'endpoint', endpoint));
    perform rowcast._switch_lanes(target), rowcast._config_changed();
    perform rowcast._signal(
        'take_over',
        jsonb_build_object(
            'endpoint_id', target, 'slot', copy.slot_name, 'publication', publication,
            'restart_lsn', copy.restart_lsn)::text,
        coalesce(jsonb_agg(routing || jsonb_build_object(
            -- That publication may give a partition's changes under its own name.
            'inheritors',
            routing -> 'inheritors' || to_jsonb(array_remove(published, (entity).relation::oid)::bigint[]),
            -- Its rows may lack a column that was added since, which starts no version.
            'next_version', routing -> 'version',
            -- A column that has since been dropped may have been private.
            'has_allow_list', true)), '[]')::text)
    from rowcast._taken_tables(target, publication)
    cross join rowcast._routing(entity, array(
        select a from rowcast._activations a where (entity_id, endpoint_id) = ((entity).id, target) and active)) routing
    where published is not null;
    return copy.confirmed_flush_lsn;
end $$;

create or replace function rowcast._report_take_over(target bigint, cause text)
returns void
language plpgsql as $$
begin
    update rowcast._take_overs set failure = cause where endpoint_id = target;
    insert into rowcast._gaps (code, entity_id, message)
    select distinct 'take_over_failed', e.id, format('the take-over of %s failed: %s', e.name, cause)
    from rowcast._activations a
    join rowcast._entities e on e.id = a.entity_id
    where a.endpoint_id = target and a.active and not e.business
    on conflict do nothing;
end $$;

create or replace function rowcast._sweep_take_overs()
returns void
language plpgsql as $$
begin
    if not exists (select from rowcast._take_overs where not is_read)
        and not exists (select from rowcast._slot_copies)
    then
        return;
    end if;
    lock table rowcast._take_overs in share update exclusive mode;
    -- Only those whose end is committed, or a rollback could bring back one that has no slot.
    perform pg_drop_replication_slot(slot_name)
    from rowcast._slot_copies
    where not active and endpoint_id not in (select endpoint_id from rowcast._take_overs where not is_read);
    update rowcast._take_overs set is_read = true
    where not is_read and signalled_by <= (select lsn from rowcast._checkpoint);
    update rowcast._take_overs set signalled_by = pg_current_wal_insert_lsn() where signalled_by is null;
    -- So that the checkpoint gets there in an idle database.
    perform rowcast._signal('none') where found;
end $$;

create or replace view rowcast._take_over_findings as
select case when s.slot_name is null then 'problem' else 'warning' end as severity,
       'awaits_take_over' as code,
       format('endpoint %s gets no table''s changes until it takes over from the slot %s%s',
              p.name, p.slot, case when s.slot_name is null then ', which does not exist' end) as message,
       format('Run: rowcast take-over %s %s; or to start from now, clear its option take_over.', p.slot, p.name)
           as remedy
from rowcast._awaiting_endpoints p
left join pg_replication_slots s on s.slot_name = p.slot and s.database = current_database();
