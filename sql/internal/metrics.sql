-- The gauges of /metrics. They come from here, so a standby daemon reports the same as the leader.
create or replace function rowcast._gauges()
returns jsonb
language sql as $$
    with status as materialized (select * from rowcast._status),
    lanes as materialized (select * from rowcast._lane_states),
    limits as materialized (
        select
            jsonb_build_object(
                'entity', coalesce(entity, ''),
                'endpoint', coalesce(endpoint, ''),
                'per', per,
                'mode', mode
            ) as labels,
            *
        from rowcast._limit_use
    ),
    samples (name, help, labels, value) as (
        select 'healthy', 'Whether rowcast status reports no problem', '{}'::jsonb, healthy::int::float8
        from status
        union all
        select 'problem', 'Current problems, by their code in the runbook', jsonb_build_object('code', code), count(*)
        from rowcast._findings
        where severity = 'problem'
        group by code
        union all
        select 'retained_wal_bytes', 'WAL that the slot keeps PostgreSQL from removing', '{}', retained_wal_bytes
        from status
        union all
        select 'storage_bytes', 'Size of the backlog and the error log', '{}', storage_bytes
        from status
        union all
        select 'storage_budget_bytes', 'Size at which reading stops', '{}', storage_budget_bytes
        from status
        union all
        select
            'backlog_events', 'Events waiting in a lane',
            jsonb_build_object('endpoint', endpoint, 'entity', entity),
            waiting
        from lanes
        union all
        select
            'backlog_age_seconds', 'Age of a lane''s oldest waiting event',
            jsonb_build_object('endpoint', endpoint, 'entity', entity),
            coalesce(extract(epoch from oldest_age), 0)
        from lanes
        union all
        select 'error_log_events', 'Events in the error log', jsonb_build_object('endpoint', endpoint), sum(events)
        from (
            select endpoint, count(*)
            from rowcast._errors
            group by endpoint
            union all
            select name, 0 from rowcast._endpoint_states
        ) logged (endpoint, events)
        group by endpoint
        union all
        select 'limit_events', 'Events that a limit allows in its window', labels, events
        from limits
        union all
        select 'limit_used_events', 'Events in a limit''s fullest window', labels, used
        from limits
    )
    select jsonb_build_object('source', (select source from status), 'gauges', jsonb_agg(gauge))
    from (
        select jsonb_build_object(
            'name', 'rowcast_' || name,
            'help', help || '.',
            'samples', jsonb_agg(jsonb_build_array(labels, value))
        )
        from samples
        where value is not null
        group by name, help
    ) gauges (gauge)
$$;

create or replace function rowcast._problem_codes()
returns jsonb
language sql
return to_jsonb(array(select distinct code from rowcast._findings where severity = 'problem'));
