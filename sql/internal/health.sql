-- Why changes can no longer be read from the checkpoint on. While any row is here, nothing is sent.
create or replace view rowcast._stream_gaps as
(
    select code, message, remedy
    from (select) always
    left join rowcast._checkpoint c on true
    left join rowcast._slot s on true
    cross join lateral (values
        (1, c.lsn is null, 'no_slot_yet', 'the installation has no replication slot yet', 'Run: rowcast init'),
        (2, (c.system_identifier, c.database_oid) <> (
                (pg_control_system()).system_identifier,
                (select oid from pg_database where datname = current_database())),
            'copy',
            'this database was restored, copied or upgraded from the one that rowcast was reading',
            'Run: rowcast recover'),
        (3, s.slot_name is null,
            'slot_missing',
            format(
                'the slot %s is gone: it was dropped, or this server is a restored backup or a promoted standby',
                c.slot),
            'Run: rowcast recover'),
        (4, s.wal_status = 'lost' or s.restart_lsn is null,
            'slot_invalidated',
            format('PostgreSQL invalidated the slot %s and removed WAL that was not read', c.slot),
            'Run: rowcast recover'),
        -- Only the leader can compare a slot in use: for anyone else it may have moved since their snapshot.
        (5, s.confirmed_flush_lsn > c.lsn
                and (s.active_pid is null or pg_backend_pid() in (select pid from rowcast._leader)),
            'slot_moved',
            format(
                'the slot %s is at %s, past the checkpoint at %s: something else advanced or recreated it',
                c.slot, s.confirmed_flush_lsn, c.lsn),
            'Run: rowcast recover'),
        (6, c.publication_oid is distinct from (select oid from rowcast._publication),
            'publication_changed',
            'the publication rowcast was dropped, recreated or altered',
            'Run: rowcast recover')
    ) checks (rank, failed, code, message, remedy)
    where failed
    order by rank
    limit 1
)
union all
select code, message, 'Run: rowcast recover' from rowcast._gaps where entity_id is null;

-- Where changes may be missing although reading goes on.
create or replace view rowcast._partial_gaps as
select code, entity_id, message, found_at from rowcast._gaps where entity_id is not null
union all
select 'publication_altered', null, 'the publication rowcast was altered for a while', null
from rowcast._checkpoint c
join rowcast._publication p on p.oid = c.publication_oid
where p.edition <> c.publication_edition and not exists (select from rowcast._stream_gaps);

create or replace view rowcast._stop_reasons as
select code, message, remedy from rowcast._stream_gaps
union all
select 'synchronous_standby',
    format(
        'synchronous_standby_names (%s) would make commits wait for rowcast, so it stays disconnected',
        current_setting('synchronous_standby_names')),
    'Name the real standbys in synchronous_standby_names instead.'
where rowcast._would_be_synchronous(coalesce(
    (
        select application_name
        from pg_stat_activity
        join rowcast._leader using (pid)
    ),
    'rowcast'));

-- Problems make rowcast unhealthy; warnings do not. docs/runbook.md has an entry for each code.
create or replace view rowcast._findings as
select 'problem' as severity, code, message, remedy from rowcast._stop_reasons
union all
select 'problem', code, message || ', so changes may be missing', 'Run: rowcast recover' from rowcast._partial_gaps
union all
select 'problem', 'table_unrepaired',
    format('updates and deletes on the table of %s fail until it is repaired: %s', name, unrepaired),
    'End that transaction, or undo the DDL.'
from rowcast._entities
where unrepaired is not null
union all
select * from rowcast._table_findings
union all
select * from rowcast._view_findings
union all
select * from rowcast._pattern_findings
union all
select * from rowcast._take_over_findings
union all
select 'problem', 'column_lost',
    format('endpoint %s names the column %s, which none of its entities has', p.name, lacking.name),
    'Change that option with rowcast.alter_endpoint.'
from rowcast._endpoints p
join rowcast._lacking_columns lacking on lacking.endpoint_id = p.id
union all
select 'problem', 'daemon_stopped', 'the daemon is not running', 'Start it: systemctl start rowcast, or rowcast run'
where not exists (select from rowcast._running_daemon)
union all
select 'problem', 'not_reading', concat('the daemon is not reading changes', ': ' || fault), 'See the daemon''s log.'
from rowcast._checkpoint
where fault is not null
    or (
        exists (select from rowcast._leader)
        and not exists (select from rowcast._stop_reasons)
        and not exists (select from rowcast._slot where active_pid is not null)
    )
union all
select
    case state when 'paused' then 'warning' else 'problem' end,
    'endpoint_' || state,
    concat('endpoint ', name, ' is ', state, ': ' || reason),
    case state
        when 'paused' then format('Run: rowcast endpoint resume %s', name)
        else 'Mend the broker or the endpoint. Its events wait, and follow by themselves.'
    end
from rowcast._endpoint_states
where state <> 'ready'
union all
select
    case when used >= budget then 'problem' else 'warning' end,
    case when used >= budget then 'storage_full' else 'storage_half' end,
    format(
        'the backlog and the error log take %s of the %s budget%s',
        pg_size_pretty(used),
        pg_size_pretty(budget),
        case when used >= budget then ', so reading has stopped and PostgreSQL retains WAL' end),
    'Deliver or discard events, or raise the setting storage_budget.'
from rowcast._storage
where used >= budget / 2
union all
select 'warning', 'share_half',
    format('the events of role %s take %s of its %s share of the storage budget',
           tenant::regrole, pg_size_pretty(used), pg_size_pretty(share)),
    'Have it deliver or discard them, or raise storage_budget. Past its share, its activations end.'
from rowcast._shares
where used >= share / 2
union all
select 'warning', 'subscription_paused',
    format('the subscription of %s to %s.%s is paused', s.handler, e.name, s.event),
    format('Run: rowcast subscription resume %L %L', e.name || '.' || s.event, s.handler)
from rowcast._subscriptions s
join rowcast._entities e on e.id = s.entity_id
where s.paused
union all
select 'problem', 'backfill_failing',
    format('backfill %s is failing: %s', id, reason),
    format('Mend that, or run: rowcast backfill cancel %s', id)
from rowcast._backfill_states
where state = 'failing'
union all
select case when p.restricted or p.url = 'sql:' then 'warning' else 'problem' end,
    'activation_ended',
    format('%s is no longer sent to %s, because %s', e.name, p.name, min(a.ended_because)),
    'Mend that and activate it again, with a backfill for what was missed; '
    'or deactivate it, which clears this.'
from rowcast._activations a
join rowcast._entities e on e.id = a.entity_id
join rowcast._endpoints p on p.id = a.endpoint_id
where a.ended_because is not null
group by e.name, p.id
union all
select 'problem', 'upkeep_failing', format('the daemon fails to %s: %s', task, cause), 'Mend that. Events still flow.'
from rowcast._upkeep_faults
union all
select 'warning', 'errors', 'the error log holds events', 'Run: rowcast errors list'
from rowcast._storage
where errors > 0
union all
select 'warning', 'limit_crossed',
    format('%s events crossed the threshold of %s; all were sent', used, description),
    format(
        'To hold the excess back: rowcast limit set %s %L%s%s',
        events, per, ' --entity ' || quote_literal(entity), ' --endpoint ' || endpoint)
from rowcast._limit_use
where mode = 'warn' and used > events;

create or replace view rowcast._totals as
select
    i.source, exists (select from rowcast._running_daemon) as daemon_running,
    c.slot, c.lsn as checkpoint_lsn, c.saved_at as checkpoint_at, c.control_number,
    (
        select pg_current_wal_lsn() - restart_lsn from rowcast._slot where not pg_is_in_recovery()
    )::bigint as retained_wal_bytes,
    (select coalesce(sum(events), 0) from rowcast._waiting) as waiting,
    s.errors,
    s.used as storage_bytes,
    s.budget as storage_budget_bytes
from rowcast._installation i
left join rowcast._checkpoint c on true
cross join rowcast._storage s;

create or replace view rowcast._status as
select t.*, f.problems = '{}' as healthy, f.problems, f.warnings
from rowcast._totals t
cross join (
    select
        coalesce(array_agg(message || '. ' || remedy) filter (where severity = 'problem'), '{}') as problems,
        coalesce(array_agg(message || '. ' || remedy) filter (where severity = 'warning'), '{}') as warnings
    from rowcast._findings
) f;
