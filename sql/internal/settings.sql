create or replace view rowcast._setting_definitions (
    name, kind, least, most, default_value, per_endpoint, description
) as
values
    ('retry_count', 'integer', 0::numeric, 100::numeric, '8', true,
     'Retries of a refused event before it rests in the error log'),
    ('retry_wait', 'duration', 0, 86400e3, '1000 ms', true,
     'Wait before the first retry; it doubles, up to 10 minutes'),
    ('endpoints_per_event', 'integer', 1, 1000, '10', true,
     'Endpoints that one event may be activated to, per legal entity'),
    ('secret_cache', 'duration', 0, 86400e3, '5 minutes', true,
     'How long a secret is used before it is read again'),
    ('max_in_flight', 'integer', 1, 65536, '4096', true,
     'Events sent and not yet confirmed'),
    ('order', 'commit or strict', null, null, 'commit', true,
     'In strict order one message is in flight, and whatever waits holds up the endpoint'),
    ('coalesce', 'duration or off', 0, 86400e3, 'off', true,
     'A row''s changes within this time, or while they wait, leave as one event'),
    ('give_up_after', 'duration or off', 1e3, 31622400e3, 'off', true,
     'Time in the backlog after which events move to the error log'),
    ('on_unroutable', 'log or drop', null, null, 'log', true,
     'What becomes of an event that no queue takes'),
    ('bundle_size', 'integer', 1, 1000, '1', true,
     'Events in one message or request; above 1 they are a JSON array'),
    ('timeout', 'duration or 0', 100, 300e3, '10 seconds', true,
     'How long an HTTP request or a deferred subscription may take; 0 means the default'),
    ('retention', 'duration', 3600e3, 316224000e3, '7 days', true,
     'How long history keeps events, and a listener the ids of messages'),
    ('trace_retention', 'duration or off', 60e3, 316224000e3, '24 hours', false,
     'How long the trace keeps changes, if storage_budget leaves it room'),
    ('threads', 'integer', 1, 64, '1', false,
     'The daemon''s threads; those past the first format and send'),
    ('storage_budget', 'size', 1048576, 1e15, '10 GB', false,
     'Room for the backlog and the error log together'),
    ('history_budget', 'size', 1048576, 1e15, '10 GB', false,
     'Room for history; past it the oldest events go early'),
    ('allowed_hosts', 'hosts', null, null, '', false,
     'The hosts that subscribers'' own endpoints may reach');

-- One row per setting for the installation (endpoint_id is null), and one for each endpoint.
create or replace view rowcast._effective_settings as
select d.name, e.id as endpoint_id, v.value, rowcast._amount(d.kind, v.value) as amount
from rowcast._setting_definitions d
cross join (select id, url from rowcast._endpoints union all select null, null) e
left join rowcast._settings own on own.name = d.name and own.endpoint_id = e.id
left join rowcast._settings shared on shared.name = d.name and shared.endpoint_id is null
cross join lateral (
    select coalesce(
        own.value,
        case when e.url = 'sql:' then case d.name when 'timeout' then '30 seconds' when 'coalesce' then 'off' end end,
        shared.value,
        d.default_value)
) v (value);

create or replace function rowcast._setting(name text, endpoint_id bigint default null)
returns numeric
language sql stable
return (
    select amount
    from rowcast._effective_settings s
    where s.name = _setting.name and s.endpoint_id is not distinct from _setting.endpoint_id);

create or replace function rowcast._fits(definition rowcast._setting_definitions, value text)
returns boolean
language plpgsql stable as $$
begin
    if definition.kind = 'hosts' then
        return length(value) <= 65536 and not exists (
            select from unnest(rowcast._list(value)) host where host !~ '^([a-z0-9._-]+|\[[0-9a-f:.]+\])(:\d{1,5})?$');
    end if;
    return value = any (string_to_array(definition.kind, ' or ')) and value <> 'duration' and definition.kind ~ ' or '
        or coalesce(rowcast._amount(definition.kind, value) between definition.least and definition.most, false);
exception when data_exception then
    return false;
end $$;

create or replace function rowcast._store_setting(caller regrole, name text, value text, endpoint text default null)
returns void
language plpgsql as $$
declare
    definition rowcast._setting_definitions;
    target bigint := case when endpoint is not null then rowcast._endpoint_id(caller, endpoint, listens => null) end;
begin
    select *
    into definition
    from rowcast._setting_definitions d
    where d.name = lower(_store_setting.name);
    value := lower(trim(value));
    if not found then
        perform rowcast._refuse(
            format('there is no setting %L', name),
            (select concat(
                 rowcast._suggestion(_store_setting.name, array_agg(d.name)),
                 'The settings are ', string_agg(d.name, ', '), '.')
             from rowcast._setting_definitions d));
    elsif target is not null and not definition.per_endpoint then
        perform rowcast._refuse(format('%s is one setting for all endpoints', name), 'Leave the endpoint out.');
    elsif value is not null and not rowcast._fits(definition, value) then
        perform rowcast._refuse(
            format('%s cannot be %L', definition.name, value),
            format('Give %s.', case definition.kind
                when 'integer' then format('a whole number from %s to %s', definition.least, definition.most)
                when 'size' then 'a size of at least 1 MB, such as 10 GB'
                when 'log or drop' then definition.kind
                when 'commit or strict' then definition.kind
                when 'hosts' then 'host or host:port, with commas between, such as mq.example:5671,hooks.example'
                else format(
                    'a %s, such as 5 minutes, from %s to %s; a bare number is milliseconds',
                    definition.kind,
                    justify_hours(definition.least * interval '1 ms'),
                    justify_hours(definition.most * interval '1 ms'))
            end));
    elsif definition.name = 'bundle_size'
        and value <> '1'
        and not (select (rowcast._kind(url)).bundles from rowcast._endpoints where id = target)
    then
        perform rowcast._refuse(format('%s cannot send bundles', endpoint), 'Its kind batches events by itself.');
    end if;
    delete from rowcast._settings s
    where s.name = definition.name and s.endpoint_id is not distinct from target;
    insert into rowcast._settings (name, endpoint_id, value)
    select definition.name, target, _store_setting.value where _store_setting.value is not null;
    perform rowcast._audit(
        caller, 'set_setting', jsonb_build_object('name', definition.name, 'value', value, 'endpoint', endpoint));
    perform rowcast._config_changed();
end $$;
