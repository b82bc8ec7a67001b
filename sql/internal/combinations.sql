-- Settings, options and limits that are each right, and cannot be honoured together. Each call that changes one
-- checks last, so that `apply` can pass through such a state.

-- For one endpoint, or for all but the subscribers', which must not stand in an administrator's way.
create or replace function rowcast._check_combinations(endpoint text default null)
returns void
language plpgsql stable as $$
begin
    perform rowcast._refuse(format('endpoint %s %s', p.name, c.cause), c.remedy, 'invalid_parameter_value')
    from rowcast._endpoints p
    cross join lateral (
        select p.options ? 'bundle_by' as by_transaction,
               p.options @> '{"format": "debezium"}' as is_debezium,
               bool_or(s.name = 'coalesce' and s.value <> 'off') as coalesces,
               bool_or(s.name = 'order' and s.value = 'strict') as is_strict
        from rowcast._effective_settings s
        where s.endpoint_id = p.id and s.name in ('coalesce', 'order')) has
    cross join lateral (values
        (by_transaction and coalesces,
         'cannot both coalesce and bundle by transaction, because a merged event belongs to several transactions',
         'Set coalesce to off for it, or leave bundle_by out.'),
        (is_strict and coalesces,
         'cannot both coalesce and keep strict order, because merged events keep their order only for each key',
         'Set coalesce to off for it, or order to commit.'),
        (p.url = 'sql:' and coalesces,
         'cannot coalesce, because a subscription handles every event',
         'Leave coalesce off for it.'),
        (by_transaction and exists (
             select from rowcast._limits l where mode = 'delay' and coalesce(l.endpoint_id, p.id) = p.id
             union all
             select from rowcast._limit_patterns l where mode = 'delay' and coalesce(l.endpoint_id, p.id) = p.id),
         'cannot both bundle by transaction and have a limit that delays, because that would split transactions',
         'Give the limit the mode warn or another endpoint, or leave bundle_by out.'),
        (by_transaction and exists (
             select from rowcast._settings s where (s.name, s.endpoint_id) = ('bundle_size', p.id) and value <> '1'),
         'cannot have both bundle_size and bundle_by, because a bundle then holds its whole transaction',
         'Reset bundle_size for it, or leave bundle_by out.'),
        (by_transaction and (
             jsonb_typeof(p.options -> 'headers') = 'array' and p.options -> 'headers' <> '[]'
             or concat(p.options ->> 'routing_key', p.options ->> 'session_id') ~ '\{(?!source\})'),
         'cannot both bundle by transaction and route by an event''s fields, because a bundle''s events differ in them',
         'Leave out headers, and any field but {source} in routing_key and session_id.'),
        (not is_debezium and (
             p.options ? 'debezium'
             or concat(p.options ->> 'routing_key', p.options ->> 'topic', p.options ->> 'exchange')
                 ~ '\{(topic|key)\}'),
         'has the option debezium, {topic} or {key}, which are for the format debezium',
         'Give it that format.'),
        (is_debezium and (p.options ?| '{prefix,bundle_by}' or p.url like 'eventgrid:%' or exists (
             select from rowcast._settings s where (s.name, s.endpoint_id) = ('bundle_size', p.id) and value <> '1')),
         'cannot have the format debezium with a prefix, bundles or Event Grid, because Debezium''s records have none',
         'Leave those out. topic.prefix goes in the option debezium.'),
        (p.options ? 'body' and p.options ->> 'format' <> 'rowcast',
         'cannot have both a body and a format, because the body is its format',
         'Leave one out.'),
        (p.options ->> 'exchange_type' = 'direct' and p.options ? 'queue'
             and coalesce(p.options ->> 'routing_key', case when not (is_debezium or by_transaction) then '{' end)
                 like '%{%',
         'cannot bind its queue to a direct exchange, because its routing key is not always the same',
         'Give a routing_key without fields, or leave queue out and bind it yourself.')
    ) c (is_impossible, cause, remedy)
    where coalesce(p.name = endpoint, not p.restricted) and not p.removed and not p.listens and c.is_impossible;
end $$;

create or replace function rowcast._set_setting(caller regrole, name text, value text, endpoint text default null)
returns void
language plpgsql as $$
begin
    perform rowcast._store_setting(caller, name, value, endpoint);
    perform rowcast._check_combinations(endpoint) where lower(trim(name)) in ('coalesce', 'order', 'bundle_size');
end $$;
