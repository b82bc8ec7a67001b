-- What history endpoints have been sent, and sending it again.

-- Before compression. 200 bytes stand for the other columns and the index entries.
create or replace function rowcast._history_bytes(payload bytea)
returns integer
language sql immutable
return octet_length(payload) + 200;

create or replace function rowcast._store_history(
    endpoint text,
    numbers bigint[],
    entities bigint[],
    events text[],
    legal_entities text[],
    former_legal_entities text[],
    keys text[],
    correlation_ids text[],
    times bigint[],
    payloads bytea[])
returns void
language plpgsql as $$
declare
    target constant bigint := (select id from rowcast._endpoints where name = endpoint and not removed);
    may_repeat boolean;
begin
    if target is null then
        return;
    end if;
    select is_repeated or exists (
        select from rowcast._history where control_number between first and last and endpoint_id = target)
    into may_repeat
    from (select min(n), max(n), count(distinct n) < count(*) from unnest(numbers) n) given (first, last, is_repeated);
    -- Being ready for a conflict makes each insert a third slower. One that comes unforeseen, from a connection
    -- that was cut, fails the batch, which is sent again.
    execute format($sql$
        with kept as (
            insert into rowcast._history (
                endpoint_id, control_number, entity_id, event, legal_entity, former_legal_entity, key, correlation_id,
                committed_at, payload)
            select $1, number, entity, event, legal_entity, former_legal_entity, left(key, 500),
                   left(correlation_id, 500), rowcast._time(micros), payload
            from (
                select unnest($2), unnest($3), unnest($4), unnest($5), unnest($6), unnest($7), unnest($8), unnest($9),
                       unnest($10)
            ) h (number, entity, event, legal_entity, former_legal_entity, key, correlation_id, micros, payload)
            %s
            returning rowcast._history_bytes(payload) as bytes)
        insert into rowcast._usage (bytes, history)
        select 0, sum(bytes) from kept having count(*) > 0
        $sql$, case when may_repeat then 'on conflict do nothing' end)
    using target, numbers, entities, events, legal_entities, former_legal_entities, keys, correlation_ids, times,
          payloads;
end $$;

-- Has the daemon pass these events of history through the endpoint's activations. `search` is how they were found.
create or replace function rowcast._replay(caller regrole, endpoint text, numbers bigint[], search jsonb)
returns bigint
language plpgsql set plan_cache_mode = force_custom_plan as $$
#variable_conflict use_variable
declare
    events_per_request constant integer := 512;
    destination constant bigint := rowcast._endpoint_id(caller, endpoint);
    replayed bigint;
    entities bigint[];
begin
    with chosen as (
        select h.entity_id, h.control_number, min(h.committed_at) as committed_at,
               (row_number() over (partition by h.entity_id order by h.control_number) - 1) / events_per_request as part
        from rowcast._history h
        where h.control_number in (select unnest(numbers))
        group by h.entity_id, h.control_number
    ), requests as (
        insert into rowcast._requests as r
            (kind, entity_id, position, endpoint_id, reselect, events, last_number, oldest_at, numbers)
        select 'replay', entity_id, '{0}', destination, true, count(*), max(control_number), min(committed_at),
               array_agg(control_number order by control_number)
        from chosen
        group by entity_id, part
        order by min(control_number)
        returning r.entity_id, r.events)
    select coalesce(sum(events), 0), array_agg(distinct entity_id) into replayed, entities from requests;
    perform rowcast._require_read(caller, entity), rowcast._check_filters_of_stored(entity, destination)
    from unnest(entities) entity;
    perform rowcast._wake_daemon();
    perform rowcast._audit(caller, 'replay', search || jsonb_build_object('endpoint', endpoint, 'events', replayed));
    return replayed;
end $$;

create or replace function rowcast._replaying()
returns int8multirange
language sql stable
return (
    select coalesce(range_agg(int8range(numbers[1], last_number, '[]')), '{}')
    from rowcast._requests
    where kind = 'replay');

-- Lets the oldest events go while history is over its budget. Returns whether any did.
create or replace function rowcast._trim_history()
returns boolean
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    excess constant bigint := (select sum(history) from rowcast._usage) - rowcast._setting('history_budget');
    replaying int8multirange;
begin
    if (excess > 0) is not true then
        return false;
    end if;
    replaying := rowcast._replaying();
    with oldest as (
        select ctid, sum(bytes) over (order by control_number, endpoint_id) - bytes as freed_before
        from (
            select ctid, control_number, endpoint_id, rowcast._history_bytes(payload) as bytes
            from rowcast._history
            where not replaying @> control_number
            order by control_number, endpoint_id
            limit 20000) candidates
    ), gone as (
        delete from rowcast._history
        where ctid = any (array(select ctid from oldest where freed_before < excess))
        returning payload)
    insert into rowcast._usage (bytes, history)
    select 0, -sum(rowcast._history_bytes(payload)) from gone having count(*) > 0;
    return found;
end $$;

-- Expires by the hour, a little at a time, and keeps what a replay has yet to send. Returns whether there is more.
create or replace function rowcast._expire_history()
returns boolean
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    most constant integer := 20000;
    replaying constant int8multirange := rowcast._replaying();
    due record;
    expired bigint;
begin
    for due in
        select id,
               case when removed then 'infinity'
                    else date_trunc('hour', now()) - rowcast._setting('retention', id) * interval '1 ms' end as before
        from rowcast._endpoints
    loop
        with history as (
            delete from rowcast._history
            where ctid = any (array(
                select ctid
                from rowcast._history
                where endpoint_id = due.id and stored_at < due.before and not replaying @> control_number
                limit most))
            returning rowcast._history_bytes(payload) as bytes
        ), counted as (
            insert into rowcast._usage (bytes, history)
            select 0, -sum(bytes) from history having count(*) > 0
        ), received as (
            delete from rowcast._received
            where ctid = any (array(
                select ctid from rowcast._received where listener_id = due.id and received_at < due.before limit most))
            returning 1)
        select (select count(*) from history) + (select count(*) from received) into expired;
        if expired >= most then
            return true;
        end if;
    end loop;
    return false;
end $$;
