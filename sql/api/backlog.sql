-- The events of one batch. Their head is matched as text, because the json operators refuse a \u0000 anywhere.
create or replace function rowcast._unpack(batch bytea)
returns table (control_number bigint, event text, legal_entity text, line text) language sql stable rows 400
begin atomic
    select substring(split_part(line, ',', 1) from 19)::bigint, head ->> 'event', head ->> 'legal_entity', line
    from string_to_table(convert_from(batch, 'UTF8'), E'\n') line,
         lateral (select (left(line, strpos(line, ',"source":"') - 1) || '}')::json) h (head);
end;

-- Each batch with what is left of it.
create or replace view rowcast._batches as
select b.id, b.endpoint_id, b.entity_id, b.first_number, b.last_number, b.stored_at, b.payload,
       coalesce(l.delivered_through, 0) as delivered_through,
       case when b.first_number <= l.delivered_through then l.head_left else b.events end as events,
       case when b.first_number <= l.delivered_through then l.head_at else b.oldest_at end as oldest_at
from rowcast._backlog b left join rowcast._lanes l using (endpoint_id, entity_id)
where b.last_number > coalesce(l.delivered_through, 0);

create or replace view rowcast.backlog with (security_barrier) as
select p.name as endpoint, e.name as entity, u.control_number, u.event, u.legal_entity, b.stored_at,
       case when rowcast._may_read_entity(e.name, e.business, e.relation) then u.line::json end as payload
from rowcast._batches b
join rowcast._endpoints p on p.id = b.endpoint_id
join rowcast._entities e on e.id = b.entity_id
cross join rowcast._unpack(b.payload) u
where u.control_number > b.delivered_through and ((select rowcast._holds('manage_endpoints')) or rowcast._acts_as(p.owner));

-- Takes the oldest batches out of an endpoint's lanes, or one of them, and returns how many events they held.
-- With log_as or resend_to the events go to the error log; otherwise they are gone.
create or replace function rowcast._take_backlog(
    target bigint, entity bigint, log_as text default null, resend_to text default null,
    stored_before timestamptz default 'infinity', most_batches integer default null)
returns bigint language plpgsql as $$
declare
    batch record;
    taken bigint := 0;
    endpoint constant text := (select name from rowcast._endpoints where id = target);
    heir constant bigint := (select id from rowcast._endpoints where name = resend_to and not removed);
begin
    for batch in select id, entity_id, last_number, delivered_through, events from rowcast._batches
                 -- Always from the start of a lane, even if the clock has stepped back between batches.
                 join (select entity_id, max(last_number) as through from rowcast._backlog
                       where endpoint_id = target and stored_at < stored_before group by entity_id) due using (entity_id)
                 where endpoint_id = target and entity_id = coalesce(entity, entity_id) and last_number <= due.through
                 order by entity_id, last_number limit most_batches loop
        with gone as (delete from rowcast._backlog where id = batch.id returning payload)
        insert into rowcast._errors (endpoint, entity_id, control_number, event, legal_entity, cause, attempts, attempts_left,
                                     next_attempt_at, payload)
        select coalesce(resend_to, endpoint), batch.entity_id, u.control_number, u.event, u.legal_entity,
               coalesce(log_as, format('moved from the removed endpoint %s', endpoint)), 0,
               case when resend_to is null then 0 else (select rowcast._attempts(heir)) end,
               case when resend_to is not null then now() end, convert_to(u.line, 'UTF8')
        from gone, rowcast._unpack(gone.payload) u
        where coalesce(log_as, resend_to) is not null and u.control_number > batch.delivered_through;
        insert into rowcast._discards (endpoint_id, entity_id, through) values (target, batch.entity_id, batch.last_number);
        taken := taken + batch.events;
    end loop;
    perform rowcast._wake_daemon() where taken > 0;
    return taken;
end $$;

create or replace function rowcast.discard_backlog(endpoint text, entity text default null) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform rowcast._audit('discard_backlog', jsonb_build_object('endpoint', endpoint, 'entity', entity));
    return rowcast._take_backlog(rowcast._endpoint_id(endpoint), case when entity is not null then rowcast._entity_id(entity) end);
end $$;

create or replace view rowcast.lanes as
with waiting as materialized (
    select endpoint_id, entity_id, sum(events) as events, min(oldest_at) as oldest_at from rowcast._batches group by 1, 2
), daemon as materialized (
    select exists (select from rowcast._running_daemon) as running
)
select p.name as endpoint, e.name as entity, s.state,
       case when not daemon.running then 'the daemon is not running'
            when s.state = 'paused' then 'the endpoint is paused'
            when s.state = 'failing' then o.fault
            when s.state = 'delayed' then coalesce((select 'limit of ' || description from rowcast._limit_use where id = l.held_by),
                                                   'the backlog is draining')
       end as reason,
       coalesce(w.events, 0) as waiting,
       date_trunc('second', now() - w.oldest_at) as oldest_age,
       case when s.state = 'delayed' and daemon.running then ceil(greatest(
           -- Lanes take turns, so each of the others sends at most as many events meanwhile.
           (select sum(least(peer.events, w.events)) from waiting peer where peer.endpoint_id = p.id) / nullif(o.events_per_second, 0),
           (select max(extract(epoch from m.per) / m.events * (
                select sum(least(peer.events, w.events)) from waiting peer
                where peer.endpoint_id = p.id and (m.is_shared or peer.entity_id = e.id)))
            from rowcast._lane_limits m where (m.entity_id, m.endpoint_id) = (e.id, p.id) and (m.id = l.held_by or m.events < w.events))
       )::float8) * interval '1 second' end as time_to_drain,
       daemon.running as daemon_running
from (select endpoint_id, entity_id from rowcast._activations where active union select endpoint_id, entity_id from waiting) lane
join rowcast._endpoints p on p.id = lane.endpoint_id and not p.removed
join rowcast._entities e on e.id = lane.entity_id
left join waiting w using (endpoint_id, entity_id)
left join rowcast._lanes l using (endpoint_id, entity_id)
left join rowcast._outlets o using (endpoint_id)
cross join daemon
cross join lateral (select case when p.paused then 'paused' when o.fault is not null then 'failing'
                                when w.events > 0 then 'delayed' else 'ready' end) s (state);
