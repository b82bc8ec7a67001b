-- Which daemon leads.
--
-- Invariant: the leader is the session that _leadership names, while it is of that role and holds that advisory lock.
-- Any role can take any advisory lock, so the lock only shows that the session lives, and each leader picks a free one.

-- Slot names are cluster-wide, and a copy of this database remembers the original's.
create or replace view rowcast._slot as
select s.slot_name, s.plugin, s.active_pid, s.restart_lsn, s.confirmed_flush_lsn, s.wal_status, s.safe_wal_size,
       coalesce((to_jsonb(s) ->> 'failover')::boolean, false) as failover
from pg_replication_slots s
join rowcast._checkpoint c on c.slot = s.slot_name
where s.database = current_database();

create or replace view rowcast._leader as
select l.pid,
       coalesce(a.state_change, now()) as last_seen,
       a.wait_event in ('ClientRead', 'ClientWrite') as waits_for_client
from rowcast._leadership i
join pg_locks l
    on (l.pid, l.locktype, l.classid, l.objid, l.objsubid) = (i.pid, 'advisory', 1919907683, i.lock_key, 2)
    and l.granted
    and l.database = (select oid from pg_database where datname = current_database())
left join pg_stat_activity a on a.pid = l.pid
-- A transaction does not see the activity of sessions that began after its first look.
where (a.usesysid = i.role) is not false;

-- A leader that has been silent for this long is frozen or cut off.
create or replace view rowcast._running_daemon as
select pid from rowcast._leader where last_seen > now() - interval '30 seconds';

create or replace function rowcast._take_leadership(has_secret boolean)
returns boolean
language plpgsql as $$
declare
    key integer;
begin
    -- Asked before the row is locked too, so that a standby writes nothing.
    if not exists (select from rowcast._leader) then
        perform from rowcast._leadership for update;
    end if;
    if exists (select from rowcast._leader) then
        -- idle_session_timeout ends a frozen leader, unless it froze in the middle of a message.
        perform pg_terminate_backend(pid)
        from rowcast._leader
        where waits_for_client and last_seen < now() - interval '40 seconds';
        return false;
    end if;
    loop
        key := 1 + floor(random() * 2000000000);
        exit when pg_try_advisory_lock(1919907683, key);
    end loop;
    update rowcast._leadership
    set pid = pg_backend_pid(), role = quote_ident(session_user)::regrole, lock_key = key, has_mask_secret = has_secret;
    -- A frozen leader's replication connection may outlast its session.
    perform pg_terminate_backend(pid, 5000)
    from pg_stat_activity
    where pid = (select active_pid from rowcast._slot)
      and backend_type = 'walsender'
      and usename = session_user
      and application_name = current_setting('application_name');
    return true;
end $$;
