-- The daemon's housekeeping, every few seconds.

-- Returns whether there is more to do at once.
create or replace function rowcast._sweep()
returns boolean
language plpgsql set lock_timeout = '150ms' as $$
declare
    moved bigint;
begin
    select sum(case when p.removed then rowcast._pass_on_backlog(p, most_batches => 20)
                    else rowcast._give_up(p, s.value, s.amount) end)
    into moved
    from rowcast._endpoints p
    join rowcast._effective_settings s on s.endpoint_id = p.id and s.name = 'give_up_after'
    where (p.removed or s.amount is not null)
      and (exists (select from rowcast._backlog where endpoint_id = p.id)
           or p.removed and exists (select from rowcast._requests where endpoint_id = p.id));
    delete from rowcast._backlog
    where id in (
        select b.id
        from rowcast._lanes l, lateral (
            select id
            from rowcast._backlog
            where (endpoint_id, entity_id) = (l.endpoint_id, l.entity_id) and last_number <= l.delivered_through
            for update skip locked) b);
    delete from rowcast._discards d
    using rowcast._lanes l
    where (d.endpoint_id, d.entity_id) = (l.endpoint_id, l.entity_id) and d.through <= l.delivered_through;
    delete from rowcast._windows
    where limit_id not in (select id from rowcast._limits)
       or endpoint_id in (select id from rowcast._endpoints where removed);
    delete from rowcast._switches s
    using rowcast._switches later, rowcast._checkpoint c
    where later.entity_id = s.entity_id and later.version > s.version and later.version <= c.routing_version;
    if (select count(*) - count(distinct tenant) from rowcast._usage) > 50 then
        with entries as (
            delete from rowcast._usage
            returning *
        )
        insert into rowcast._usage (bytes, errors, history, trace, tenant)
        select sum(bytes), sum(errors), sum(history), sum(trace), tenant from entries group by tenant;
    end if;
    delete from rowcast._handled h
    where not exists (
        select from rowcast._subscriptions s
        where s.id = h.subscription_id and not rowcast._is_finished(s, h.control_number));
    -- After a step back of the clock, a retry would wait for the whole step.
    update rowcast._errors
    set next_attempt_at = now(), last_attempt_at = now()
    where id = any (array(
        select id
        from rowcast._errors
        where next_attempt_at > now() and last_attempt_at > clock_timestamp()
        for update skip locked));
    perform rowcast._truncate_if_empty('rowcast._backlog'),
            rowcast._truncate_if_empty('rowcast._errors'),
            rowcast._truncate_if_empty('rowcast._requests'),
            rowcast._truncate_if_empty('rowcast._signals', 8000000);
    perform rowcast._sweep_backfills(), rowcast._sweep_subscriptions();
    perform rowcast._merge_redactions(), rowcast._sweep_erasures(), rowcast._sweep_take_overs();
    delete from rowcast._traffic where minute < now() - interval '1 day';
    delete from rowcast._tails where pid not in (select pid from pg_stat_activity);
    return rowcast._trim_trace() or rowcast._sweep_readings() or rowcast._expire_history() or rowcast._trim_history()
        or coalesce(moved, 0) > 0;
exception when lock_not_available then
    return false;
end $$;
