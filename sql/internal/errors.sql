-- The error log: resending and discarding its entries, and what the daemon writes to it.

-- An entry that is being resent elsewhere still belongs to its own endpoint's owner.
create or replace view rowcast._error_states as
select r.*,
       case when r.next_attempt_at is null or p.id is null then 'failed' else 'retrying' end as state,
       own.id as own_endpoint_id,
       own.owner
from rowcast._errors r
left join rowcast._endpoints p on p.name = r.endpoint and not p.removed
left join rowcast._endpoints own on own.name = coalesce(r.resent_from, r.endpoint) and not own.removed;

-- Tells the trace what becomes of these entries, if they leave the log.
create or replace function rowcast._note_fate_of_errors(ids bigint[], outcome text, detail text default null)
returns void
language plpgsql as $$
begin
    perform rowcast._note_fate(p.id, entity_id, numbers, outcome, detail)
    from (
        select coalesce(resent_from, endpoint) as name, entity_id, range_agg(rowcast._only_number(control_number))
        from rowcast._errors
        where id = any (ids) and entity_id is not null
        group by 1, 2) lanes (name, entity_id, numbers)
    join rowcast._endpoints p using (name);
end $$;

create or replace function rowcast._own_errors(caller regrole, ids bigint[])
returns bigint[]
language plpgsql stable as $$
begin
    if rowcast._holds(caller, 'manage_endpoints') then
        return ids;
    end if;
    return array(select id from rowcast._error_states where id = any (ids) and rowcast._acts_as(caller, owner));
end $$;

-- A tenant cannot get around a revocation by sending the events to another of its endpoints.
create or replace function rowcast._require_entitled(caller regrole, source bigint, target bigint)
returns void
language plpgsql stable as $$
begin
    if not rowcast._holds(caller, 'manage_endpoints') then
        perform rowcast._refuse(cause, 'Discard these events, or ask for the right again.', 'insufficient_privilege')
        from rowcast._revocations
        where endpoint_id = source and entity_id = coalesce(target, entity_id) and cause is not null;
    end if;
end $$;

-- Sends logged events again, to their own endpoint or another. Returns how many were in the log.
create or replace function rowcast._resend(caller regrole, ids bigint[], endpoint text)
returns bigint
language plpgsql as $$
#variable_conflict use_variable
declare
    own constant bigint[] := rowcast._own_errors(caller, ids);
    lane record;
    destination bigint;
    attempts_allowed integer;
    resent bigint := rowcast._resend_messages(caller, own, endpoint) + rowcast._reread_failed(own);
begin
    for lane in
        select coalesce(endpoint, r.endpoint) as endpoint, r.own_endpoint_id, r.entity_id, array_agg(r.id) as ids
        from rowcast._error_states r
        where r.id = any (own) and r.entity_id is not null
        group by 1, 2, 3
    loop
        destination := rowcast._endpoint_id(caller, lane.endpoint);
        perform rowcast._require_read(caller, lane.entity_id);
        perform rowcast._require_entitled(caller, lane.own_endpoint_id, lane.entity_id)
        where destination is distinct from lane.own_endpoint_id;
        perform rowcast._copy_entitlements(lane.own_endpoint_id, destination, lane.entity_id)
        where destination <> lane.own_endpoint_id and not rowcast._holds(caller, 'manage_endpoints');
        if destination is distinct from lane.own_endpoint_id then
            perform rowcast._note_fate_of_errors(lane.ids, 'moved', 'to ' || lane.endpoint);
        elsif exists (select from rowcast._fates where endpoint_id = destination and outcome = 'moved') then
            perform rowcast._note_fate_of_errors(lane.ids, 'confirmed');
        end if;
        attempts_allowed := rowcast._setting('retry_count', destination) + 1;
        update rowcast._errors r
        set endpoint = lane.endpoint,
            resent_from = nullif(coalesce(r.resent_from, r.endpoint), lane.endpoint),
            selected_for = case r.selected_for when 0 then lane.own_endpoint_id else r.selected_for end,
            next_attempt_at = now(),
            attempts_left = attempts_allowed
        where r.id = any (lane.ids);
        resent := resent + cardinality(lane.ids);
    end loop;
    perform rowcast._wake_daemon();
    perform rowcast._audit(
        caller, 'resend', jsonb_build_object('events', resent, 'first_ids', ids[:100], 'endpoint', endpoint));
    return resent;
end $$;

create or replace function rowcast._discard(caller regrole, ids bigint[])
returns bigint
language plpgsql as $$
declare
    own constant bigint[] := rowcast._own_errors(caller, ids);
    discarded bigint;
begin
    perform rowcast._note_fate_of_errors(own, 'discarded');
    delete from rowcast._errors where id = any (own);
    get diagnostics discarded = row_count;
    perform rowcast._wake_daemon();
    perform rowcast._audit(caller, 'discard', jsonb_build_object('events', discarded, 'first_ids', ids[:100]));
    return discarded;
end $$;

-- Hands a removed endpoint's entries above `after` to its successor, or leaves them for the next of its name.
create or replace function rowcast._pass_on_errors(removed rowcast._endpoints, after bigint)
returns void
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    successor constant bigint := (select id from rowcast._endpoints e where name = removed.successor and not e.removed);
begin
    perform rowcast._note_fate_of_errors(
        array(select id from rowcast._errors where endpoint = removed.name and id > after), 'moved',
        'to ' || removed.successor)
    where successor is not null;
    update rowcast._errors
    set endpoint = coalesce(removed.successor, endpoint),
        selected_for = case
            when selected_for in (0, removed.id) and entity_id <> all (removed.successor_selects) then successor end
    where endpoint = removed.name and id > after and (successor is not null or selected_for = 0);
end $$;

-- Null if no retry is left. A resend gives all of them back, so its waits start short again.
create or replace function rowcast._next_attempt(retries integer, retries_left integer, first_wait_ms numeric)
returns timestamptz
language sql stable
return case when retries_left > 0 then now() + interval '1 ms' * least(
    first_wait_ms * 2::numeric ^ greatest(retries - retries_left, 0),
    greatest(first_wait_ms, 600e3))
end;

create or replace function rowcast._save_errors(state jsonb, payloads bytea[])
returns void
language plpgsql as $$
declare
    policies constant jsonb := (
        select jsonb_agg(jsonb_build_object(
            'endpoint_id', id,
            'name', coalesce(successor, name),
            'tenant', rowcast._tenant(id),
            'retries', rowcast._setting('retry_count', id),
            'wait', rowcast._setting('retry_wait', id)))
        from rowcast._endpoints
        where id in (
            select jsonb_path_query(state, '$.failures[*].endpoint_id')::bigint
            union
            select jsonb_path_query(state, '$.retried[*].endpoint_id')::bigint));
begin
    insert into rowcast._errors (
        endpoint, selected_for, entity_id, control_number, event, legal_entity, former_legal_entity, cause, attempts,
        attempts_left, next_attempt_at, keys, tenant, payload)
    select coalesce(p.name, ''),
           case when f.attempted then f.endpoint_id end,
           f.entity_id, f.control_number, f.event, f.legal_entity, f.former_legal_entity, f.cause, f.attempted::int,
           case when f.attempted then coalesce(p.retries, 0) else 0 end,
           case when f.attempted then rowcast._next_attempt(p.retries, p.retries, p.wait) end,
           nullif(f.keys, '{}'), p.tenant, f.payload
    from rows from (
        jsonb_to_recordset(state -> 'failures') as (
            endpoint_id bigint, entity_id bigint, control_number bigint, event text, legal_entity text,
            former_legal_entity text, cause text, attempted boolean, keys bigint[]),
        unnest(payloads)
    ) with ordinality f (
        endpoint_id, entity_id, control_number, event, legal_entity, former_legal_entity, cause, attempted, keys,
        payload, position)
    left join jsonb_to_recordset(policies) p (endpoint_id bigint, name text, tenant oid, retries int, wait numeric)
        using (endpoint_id)
    -- An event that skips its lane is not covered by settled_through, so a restart brings it again.
    where f.attempted
       or not f.attempted
          and not exists (
              select from rowcast._errors r where (r.control_number, r.endpoint) = (f.control_number, p.name))
    order by f.position;
    if state @? '$.failures[*].behind' then
        perform rowcast._put_aside(state -> 'failures', payloads);
    end if;

    -- A row that someone is resending or discarding right now is theirs.
    with outcomes as (
        select r.id, t.cause, t.attempted, p.retries, p.wait
        from jsonb_to_recordset(state -> 'retried') t (id bigint, endpoint_id bigint, cause text, attempted boolean)
        join jsonb_to_recordset(policies) p (endpoint_id bigint, name text, retries int, wait numeric)
            using (endpoint_id)
        cross join lateral (
            select id from rowcast._errors where id = t.id and endpoint = p.name for update skip locked) r
    ), delivered as (
        delete from rowcast._errors where id = any (array(select id from outcomes where cause is null))
    )
    update rowcast._errors r
    set cause = o.cause,
        attempts = attempts + o.attempted::int,
        attempts_left = case when o.attempted then greatest(attempts_left - 1, 0) else 0 end,
        last_attempt_at = now(),
        next_attempt_at = case when o.attempted then rowcast._next_attempt(o.retries, attempts_left - 1, o.wait) end,
        -- One that the other endpoint's activation does not take goes back to its own.
        endpoint = case when o.attempted then endpoint else coalesce(resent_from, endpoint) end,
        resent_from = case when o.attempted then resent_from end
    from outcomes o
    where r.id = o.id and o.cause is not null and r.id = any (array(select id from outcomes));
end $$;
