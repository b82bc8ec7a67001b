-- What the daemon calls. Its one session holds the leader's lock, so no write here outlives leadership.

create or replace function rowcast._private_tables()
returns jsonb
language sql stable
return jsonb_build_object(
    'switches', 'rowcast._switches'::regclass::oid::bigint,
    'signals', 'rowcast._signals'::regclass::oid::bigint);

-- All that a new leader needs to go on where the last one saved.
create or replace function rowcast._resume_point()
returns jsonb
language plpgsql as $$
begin
    return (
        select jsonb_build_object(
            'slot', c.slot,
            'now', rowcast._micros(clock_timestamp()),
            'checkpoint', jsonb_build_object(
                'lsn', c.lsn, 'control_number', c.control_number, 'routing_version', c.routing_version,
                'committed_at', c.committed_at),
            'traced_through', (select coalesce(max(last_number), 0) from rowcast._trace),
            'private_tables', rowcast._private_tables(),
            'routings', array(
                select routing
                from (
                    select distinct on (entity_id) *
                    from rowcast._switches
                    where version <= c.routing_version
                    order by entity_id, version desc
                ) latest
                order by version
            ),
            'lanes', array(
                select to_jsonb(l) || jsonb_build_object('head_at', rowcast._micros(head_at))
                from rowcast._lanes l
            ),
            'windows', array(
                select to_jsonb(w) || jsonb_build_object('crossed_at', rowcast._micros(crossed_at))
                from rowcast._windows w
            ))
        from rowcast._checkpoint c
    );
end $$;

create or replace function rowcast._endpoint_configs()
returns jsonb
language plpgsql stable as $$
begin
    return to_jsonb(array(
        select jsonb_build_object(
                   'id', e.id,
                   'name', e.name,
                   'url', e.url,
                   'server', rowcast._server(e.url),
                   'identity', e.identity,
                   'installation', (select identity from rowcast._installation),
                   'listens', e.listens,
                   'paused', e.paused,
                   'options', e.options,
                   'user', nullif((rowcast._url_parts(e.url))[2], ''),
                   'password', p.escaped,
                   'query', p.query,
                   'forbidden_host', case when e.restricted then rowcast._forbidden_host(e.url) end)
               || (select jsonb_object_agg(name, coalesce(to_jsonb(amount), to_jsonb(value)))
                          || jsonb_build_object('coalesces', bool_or(name = 'coalesce' and value <> 'off'))
                   from rowcast._effective_settings
                   where endpoint_id = e.id and name <> 'allowed_hosts')
        from rowcast._endpoints e
        left join rowcast._passwords p on p.endpoint_id = e.id
        where not e.removed
        order by e.id));
end $$;

-- How much WAL the standbys that a failover may promote have received. Null if there are none.
create or replace function rowcast._replicated_lsn()
returns pg_lsn
language sql
return (
    select min(coalesce(s.restart_lsn, '0/0'))
    from regexp_matches(current_setting('synchronized_standby_slots', true), '[^\s,"]+', 'g') name
    left join pg_replication_slots s on s.slot_name = lower(name[1])
);

create or replace function rowcast._snapshot()
returns jsonb
language sql stable
return (
    select jsonb_build_object(
        'next', pg_snapshot_xmax(s)::text::numeric,
        'running', array(select pg_snapshot_xip(s)::text::numeric))
    from pg_current_snapshot() s
);

-- Everything that acts at once. Read twice a second, and when notified. The rights take longest, so the daemon is told
-- how long, and asks for them less often if it must.
create or replace function rowcast._config(check_rights boolean)
returns jsonb
language plpgsql as $$
declare
    shares constant record := rowcast._enforce_shares();
    config jsonb;
    started timestamptz;
    revoked jsonb;
begin
    config := jsonb_build_object(
        'stop_reason', (select message || '. ' || remedy from rowcast._stop_reasons limit 1),
        'snapshot', rowcast._snapshot(),
        'flushed_lsn', pg_current_wal_flush_lsn(),
        'replicated_lsn', rowcast._replicated_lsn(),
        'storage_left', (select least(budget - used, shares.least_left) from rowcast._storage),
        'cut_off', shares.cut_off,
        'held_keys', rowcast._held_keys(),
        'paused_lanes', array(select to_jsonb(lane) from rowcast._paused_lanes lane),
        'merged_lanes', array(select to_jsonb(lane) from rowcast._merged_lanes lane),
        'retrying', array(
            select p.id
            from rowcast._endpoints p
            join rowcast._effective_settings s on (s.endpoint_id, s.name, s.value) = (p.id, 'order', 'strict')
            where not p.removed
              and exists (select from rowcast._errors where endpoint = p.name and next_attempt_at is not null)),
        'has_scheduled_due', (select min(not_before) <= now() from rowcast._scheduled) is true,
        'threads', rowcast._setting('threads'),
        'traces', rowcast._setting('trace_retention') is not null,
        'endpoints', rowcast._endpoint_configs(),
        'layouts_stamp', rowcast._layouts_stamp(),
        'backfills', rowcast._running_backfills(),
        'dirty_readings', array(
            select reading_id
            from rowcast._views v
            where problem is null and (select min(id) from rowcast._dirty where reading_id = v.reading_id) is not null),
        'concealed', (
            select jsonb_strip_nulls(jsonb_build_object(
                'fields', jsonb_object_agg(entity_id, fields), 'masks', jsonb_object_agg(entity_id, masks)))
            from rowcast._concealed),
        'erasures', array(select to_jsonb(e) from rowcast._erasures e),
        'key_lookups', array(
            select jsonb_build_object('id', id, 'key', plain) from rowcast._key_lookups where hashed is null),
        'redaction', (select min(id) from (select id from rowcast._requests where endpoint_id is null offset 0) r),
        'limits', array(
            select jsonb_build_object(
                'id', l.id,
                'entity_id', l.entity_id,
                'endpoint_id', l.endpoint_id,
                'events', l.events,
                'per', (extract(epoch from l.per) * 1000000)::bigint,
                'delays', l.mode = 'delay',
                'description', u.description)
            from rowcast._limits l
            join rowcast._limit_use u using (id)
            order by l.id),
        'discards', array(
            select jsonb_build_object('endpoint_id', endpoint_id, 'entity_id', entity_id, 'through', max(through))
            from rowcast._discards
            group by endpoint_id, entity_id),
        'retries_due', array(
            select jsonb_build_object('endpoint_id', p.id, 'entity_id', r.entity_id)
            from (select distinct endpoint, entity_id from rowcast._errors where next_attempt_at <= now()) r
            join rowcast._endpoints p on p.name = r.endpoint and not p.removed
            union
            select jsonb_build_object('endpoint_id', endpoint_id, 'entity_id', entity_id)
            from rowcast._requested_lanes
            where is_due));
    -- A resend may follow the return of a right, and must not be withheld again.
    check_rights := check_rights
        or config -> 'retries_due' <> '[]' and exists (select from rowcast._entitlements where revocation is not null);
    -- After the rest, so that an endpoint is never seen resumed without what was revoked before that.
    if check_rights and config -> 'stop_reason' = 'null' then
        started := clock_timestamp();
        revoked := rowcast._check_rights();
        config := config || jsonb_build_object('rights', jsonb_build_object(
            'revoked', revoked, 'took', rowcast._micros(clock_timestamp()) - rowcast._micros(started)));
    end if;
    return config;
end $$;

-- Stores the checkpoint with everything that it depends on, in one transaction.
-- `payloads` has three for each block of the trace, then the batches', and last the failures'.
create or replace function rowcast._save_progress(state jsonb, payloads bytea[])
returns void
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    batches constant integer := jsonb_array_length(state -> 'batches');
    trace_columns constant integer := 3 * jsonb_array_length(state -> 'trace');
begin
    if trace_columns > 0 then
        perform rowcast._save_trace(state -> 'trace', payloads[:trace_columns]);
        payloads := payloads[trace_columns + 1:];
    end if;
    if state -> 'fates' <> '[]' then
        perform rowcast._save_fates(state -> 'fates');
    end if;
    update rowcast._checkpoint c
    set lsn = b.lsn, control_number = b.control_number, routing_version = b.routing_version,
        committed_at = b.committed_at, saved_at = now()
    from jsonb_to_record(nullif(state -> 'checkpoint', 'null')) b (
        lsn pg_lsn, control_number bigint, routing_version bigint, committed_at bigint)
    where b.lsn > c.lsn;
    if batches > 0 then
        insert into rowcast._backlog
            (endpoint_id, entity_id, first_number, last_number, events, oldest_at, format, tenant, payload)
        select endpoint_id, entity_id, first_number, last_number, events, rowcast._time(oldest_at), format,
               t.tenant, payload
        from rows from (
            jsonb_to_recordset(state -> 'batches') as (
                endpoint_id bigint, entity_id bigint, first_number bigint, last_number bigint, events integer,
                oldest_at bigint, format smallint),
            unnest(payloads[:batches])
        ) b (endpoint_id, entity_id, first_number, last_number, events, oldest_at, format, payload)
        left join rowcast._tenant_endpoints t on t.id = b.endpoint_id;
    end if;
    if state -> 'failures' <> '[]' or state -> 'retried' <> '[]' then
        perform rowcast._save_errors(state, payloads[batches + 1:]);
    end if;
    if state -> 'requests' <> '[]' then
        perform rowcast._save_requests(state -> 'requests');
    end if;
    if state -> 'backfills' <> '[]' then
        perform rowcast._save_backfills(state -> 'backfills');
    end if;
    if state -> 'erasures' <> '[]' or state -> 'hashed_keys' <> '[]' then
        perform rowcast._save_erasures(state -> 'erasures'), rowcast._save_hashed_keys(state -> 'hashed_keys');
    end if;
    if state -> 'traffic' <> 'null' then
        insert into rowcast._traffic as t
        select date_trunc('minute', now()), events, latency_sum / 1e6, latency_most / 1e6
        from jsonb_to_record(state -> 'traffic') n (events bigint, latency_sum float8, latency_most float8)
        on conflict (minute) do update
        set events = t.events + excluded.events,
            latency_sum = t.latency_sum + excluded.latency_sum,
            latency_most = greatest(t.latency_most, excluded.latency_most);
    end if;
    if state -> 'lanes' <> '[]' then
        with saved as (
            insert into rowcast._lanes
            select endpoint_id, entity_id, settled_through, delivered_through,
                head_left, rowcast._time(head_at), held_by
            from jsonb_to_recordset(state -> 'lanes') l (
                endpoint_id bigint, entity_id bigint, settled_through bigint, delivered_through bigint,
                head_left int, head_at bigint, held_by bigint)
            on conflict (endpoint_id, entity_id) do update
            set (settled_through, delivered_through, head_left, head_at, held_by) = (
                excluded.settled_through, excluded.delivered_through,
                excluded.head_left, excluded.head_at, excluded.held_by)
            returning *
        )
        delete from rowcast._backlog
        where id = any (array(
            select b.id
            from saved s, lateral (
                select id
                from rowcast._backlog
                where (endpoint_id, entity_id) = (s.endpoint_id, s.entity_id) and last_number <= s.delivered_through
                for update skip locked
            ) b
        ));
    end if;
    insert into rowcast._windows
    select limit_id, endpoint_id, buckets, rowcast._time(crossed_at)
    from jsonb_to_recordset(state -> 'windows') w (
        limit_id bigint, endpoint_id bigint, buckets jsonb, crossed_at bigint)
    on conflict (limit_id, endpoint_id) do update
    set buckets = excluded.buckets, crossed_at = excluded.crossed_at;
    insert into rowcast._endpoint_health as o
    select endpoint_id, fault, now(), events_per_second
    from jsonb_to_recordset(state -> 'health') n (endpoint_id bigint, fault text, events_per_second float8)
    on conflict (endpoint_id) do update
    set fault = excluded.fault,
        events_per_second = excluded.events_per_second,
        changed_at = case when (o.fault is null) = (excluded.fault is null) then o.changed_at else now() end;
end $$;

create or replace function rowcast._report_fault(cause text)
returns void
language sql
begin atomic
    update rowcast._checkpoint
    set fault = cause
    where fault is distinct from cause;
end;

create or replace function rowcast._report_gap(cause text)
returns void
language sql
begin atomic
    insert into rowcast._gaps (code, message)
    values ('publication_changed', cause)
    on conflict do nothing;
end;

create or replace function rowcast._report_upkeep(failed_task text, failure text)
returns void
language plpgsql as $$
begin
    delete from rowcast._upkeep_faults where task = failed_task;
    insert into rowcast._upkeep_faults select failed_task, failure where failure is not null;
end $$;

-- The kinds of the given types and of the types inside them, and the table's key as it is now.
create or replace function rowcast._describe(relation oid, types oid[])
returns jsonb
language plpgsql as $$
begin
    return (
        with recursive described as (
            select null::oid as oid, null::jsonb as shape, types as parts
            union
            select t.oid, s.shape, s.parts
            from described, pg_type t, rowcast._type_kind(t) kind, lateral (
                select jsonb_build_object(kind, t.typbasetype::bigint), array[t.typbasetype]
                where kind = 'domain'
                union all
                select jsonb_build_object(
                           kind, jsonb_build_object('element', e.oid::bigint, 'delimiter', ascii(e.typdelim::text))),
                       array[e.oid]
                from pg_type e
                where kind in ('array', 'vector') and e.oid = t.typelem
                union all
                select jsonb_build_object(
                           kind,
                           coalesce(jsonb_agg(jsonb_build_array(attname, atttypid::bigint) order by attnum), '[]')),
                       array_agg(atttypid)
                from pg_attribute
                where attrelid = t.typrelid and attnum > 0 and not attisdropped
                having kind = 'composite'
                union all
                select to_jsonb(kind), null
                where kind not in ('domain', 'array', 'vector', 'composite')
            ) s (shape, parts)
            where t.oid = any (described.parts)
        )
        select jsonb_build_object(
            'types', coalesce(jsonb_object_agg(oid::bigint, shape) filter (where oid is not null), '{}'),
            'key', rowcast._key_columns(relation),
            'as_of', (
                select rowcast._micros(statement_timestamp())
                where not exists (select from pg_event_trigger where evtname = 'rowcast_guard' and evtenabled = 'A')))
        from described);
end $$;
