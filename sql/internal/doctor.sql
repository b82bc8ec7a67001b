-- What `rowcast doctor` adds to the findings of `status`. These checks are too slow, or too advisory, for it.

create or replace function rowcast._examine_server()
returns table (severity text, code text, message text, remedy text)
language plpgsql as $$
declare
    slot rowcast._slot;
    retained numeric;
    version constant int := current_setting('server_version_num')::int / 10000;
    has_standby constant boolean :=
        exists (select from pg_replication_slots where slot_type = 'physical')
        or exists (
            select
            from pg_stat_replication
            where pid not in (select active_pid from pg_replication_slots where active));
    holder constant text := (
        select format('%s, open since %s. End it', who, date_trunc('second', since))
        from (
            select format('the transaction of process %s (%s)', pid, concat_ws(', ', usename, datname, state)),
                   xact_start, backend_xid
            from pg_stat_activity
            where backend_xid is not null and pid <> pg_backend_pid()
            union all
            select format('the prepared transaction %L', gid), prepared, transaction from pg_prepared_xacts
        ) writers (who, since, id)
        order by age(id) desc
        limit 1);
begin
    select * into slot from rowcast._slot;
    retained := pg_current_wal_lsn() - slot.restart_lsn;
    return query
    select c.severity, c.code, c.message, c.remedy
    from (values
        (retained < 100e6, 'ok', 'slot',
         format('slot %s retains %s of WAL', slot.slot_name, pg_size_pretty(retained)),
         null),
        (retained >= 100e6, 'warning', 'retained_wal',
         format('slot %s retains %s of WAL', slot.slot_name, pg_size_pretty(retained)),
         case
             when slot.confirmed_flush_lsn - slot.restart_lsn < retained / 2
                 then 'The daemon is stopped or behind; see rowcast status.'
             else coalesce(
                 'It is held by ' || holder || '.',
                 'It has been read, and PostgreSQL lets go of it at the next checkpoint.')
         end),
        (current_setting('max_slot_wal_keep_size') = '-1', 'warning', 'unbounded_wal',
         'max_slot_wal_keep_size is unlimited, so a daemon that stays down can fill the disk with WAL',
         'Set it to what the disk can spare, such as: ALTER SYSTEM SET max_slot_wal_keep_size = ''50GB''; '
         'past it, there is a gap.'),
        (slot.safe_wal_size < retained, 'warning', 'slot_at_risk',
         format('after %s more WAL, max_slot_wal_keep_size invalidates the slot',
                pg_size_pretty(greatest(slot.safe_wal_size, 0))),
         'Let the daemon catch up, or raise max_slot_wal_keep_size.'),
        (current_setting('idle_replication_slot_timeout', true) <> '0', 'warning', 'slot_at_risk',
         format('the slot is invalidated if the daemon is down for %s',
                current_setting('idle_replication_slot_timeout', true)),
         'Run: ALTER SYSTEM SET idle_replication_slot_timeout = 0;'),
        (has_standby and version < 17, 'warning', 'failover',
         'before PostgreSQL 17 the slot does not reach standbys, so a failover leaves a gap',
         'Upgrade to 17, or plan to run "rowcast recover --same-system" after a failover.'),
        (has_standby and version >= 17 and not slot.failover, 'warning', 'failover',
         'the slot is not synchronized to standbys',
         format('Stop the daemon and run, on a replication=database connection: ALTER_REPLICATION_SLOT %s (FAILOVER);',
                slot.slot_name)),
        (has_standby and current_setting('synchronized_standby_slots', true) = '', 'warning', 'failover',
         'synchronized_standby_slots is empty, so rowcast can run ahead of the standby that would be promoted',
         'Name that standby''s slot in it. On the standby, turn on sync_replication_slots and hot_standby_feedback.'),
        (slot.failover and current_setting('synchronized_standby_slots', true) <> '', 'ok', 'failover',
         'the slot is marked for failover, and waits for the standby',
         null),
        (not exists (select from pg_event_trigger where evtname = 'rowcast_guard' and evtenabled <> 'D'),
         'warning', 'no_guard',
         'no event trigger guards against DDL, so DDL that breaks writes to an activated table '
         'is repaired only seconds later, by the daemon',
         'Keep a daemon running during migrations; or install as a role that may create event triggers.')
    ) c (applies, severity, code, message, remedy)
    where applies;
end $$;

create or replace function rowcast._examine_table(entity rowcast._entities)
returns table (severity text, code text, message text, remedy text)
language plpgsql as $$
declare
    obstacle constant text := (rowcast._obstacles(entity.relation)).to_full;
begin
    return query
    select 'problem', 'privilege',
           format('role %I cannot repair %s, which belongs to %s', current_user, t.relation, c.relowner::regrole),
           format('Run: GRANT %s TO %I;', c.relowner::regrole, current_user)
    from rowcast._tree(entity.relation) t
    join pg_class c on c.oid = t.relation
    where not pg_has_role(c.relowner, 'usage')
    union all
    select 'warning', 'unlogged_partition',
           format('partition %s is unlogged, so its changes send no events', t.relation),
           format('Run: ALTER TABLE %s SET LOGGED;', t.relation)
    from rowcast._tree(entity.relation) t
    join pg_class c on c.oid = t.relation
    where t.is_leaf and c.relpersistence = 'u'
    union all
    select 'warning', 'keys_only',
           format('%s sends keys instead of old rows, because %s', entity.name, obstacle),
           format('Remove the cause, or accept it: select rowcast.set_entity(%L, old_row => ''key'');', entity.name)
    where entity.old_row = 'full' and obstacle is not null
    union all
    select 'warning', 'needs_repair',
           format('the table of %s is not set up as rowcast needs it', entity.name),
           'Start the daemon, which repairs it as soon as it can lock it.'
    where (rowcast._plan(entity)).work;
end $$;

-- Most tables are plain ones that the daemon has found in order as they are now, and need no closer look.
create or replace function rowcast._examine_tables()
returns table (severity text, code text, message text, remedy text)
language plpgsql as $$
begin
    return query
    with unchanged as (
        select * from rowcast._digests(array(select id from rowcast._entities))
        intersect
        select * from rowcast._checked
    ), used as materialized (
        select e as entity,
               e.id in (select entity_id from unchanged)
                   and e.membership is not null
                   and (c.relkind, c.relpersistence, c.relhassubclass) = ('r', 'p', false)
                   and (c.relreplident = 'f' or e.old_row = 'key')
                   and pg_has_role(c.relowner, 'usage') as is_in_order
        from rowcast._entities e
        left join pg_class c on c.oid = e.relation
        where e.relation is not null
          and e.id not in (select entity_id from rowcast._views)
          and (e.id in (select entity_id from rowcast._activations where active) or rowcast._feeds_view(e))
    ), findings as materialized (
        select (entity).id, examined.*
        from used, rowcast._examine_table(entity) examined
        where is_in_order is not true)
    select f.severity, f.code, f.message, f.remedy from findings f
    union all
    select 'ok', 'table',
           format('%s is published with %s',
                  (entity).name, case (entity).old_row when 'full' then 'full old rows' else 'keys' end),
           null
    from used
    where (entity).id not in (
        select id from findings
        union all
        select entity_id from rowcast._gaps where entity_id is not null);
end $$;

-- Whoever owns a database usually dumps it, and pg_dump fails at the first table that it may not read.
create or replace view rowcast._dump_findings (severity, code, message, remedy) as
select 'warning',
       'dump',
       format('pg_dump now fails for role %s, which owns this database and may not read rowcast''s tables', owner),
       format('Dump as %s, or give pg_dump --exclude-schema=rowcast to leave rowcast''s configuration and events out. '
              'Or, to let it read every table of every database, run: GRANT pg_read_all_data TO %s;',
              rowcast._installer(), owner)
from (select datdba::regrole from pg_database where datname = current_database()) databases (owner)
where not has_table_privilege(owner, 'rowcast._installation', 'select');

-- Patroni's own connections give it away. What it has been told about the slot cannot be seen from here.
-- PostgreSQL itself copies a failover slot to standbys, and a copy of Patroni's would take its name there.
create or replace view rowcast._patroni_findings (severity, code, message, remedy) as
select 'warning',
       'patroni',
       format('Patroni manages this server, and drops the slot %s while no daemon reads it, '
              'unless its configuration names the slot', slot),
       format('If it does not, run patronictl edit-config and add: ' || case
                  when current_setting('server_version_num')::int < 170000
                      then 'slots: {%s: {type: logical, database: %s, plugin: pgoutput}}'
                  else 'ignore_slots: [{name: %s, type: logical, database: %s, plugin: pgoutput}]'
              end,
              slot, to_json(current_database()))
from rowcast._checkpoint
where slot is not null and exists (select from pg_stat_activity where application_name ~ '^Patroni( |$)');

create or replace function rowcast._examine()
returns jsonb
language plpgsql set jit = off as $$
begin
    return to_jsonb(array(
        select finding
        from (
            select * from rowcast._findings
            union all
            select * from rowcast._dump_findings
            union all
            select * from rowcast._patroni_findings
            union all
            select * from rowcast._examine_server()
            union all
            select * from rowcast._examine_tables()
            union all
            select examined.*
            from rowcast._entities e, rowcast._examine_view(e) examined
            where e.id in (select entity_id from rowcast._views) and rowcast._is_active(e.id)
        ) finding));
end $$;
