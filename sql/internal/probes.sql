-- Marks and test events, by which a caller finds out how far delivery has got.

-- With _progress, tells when everything committed before the call has been delivered.
create or replace function rowcast._mark()
returns pg_lsn
language plpgsql as $$
begin
    perform rowcast._require_slot();
    perform rowcast._signal('mark');
    return pg_current_wal_insert_lsn();
end $$;

-- `through` is null at first; pass back the one returned, which is set once the mark has been read.
create or replace function rowcast._progress(mark pg_lsn, through bigint)
returns jsonb
language plpgsql stable as $$
declare
    checkpoint constant rowcast._checkpoint := (select c from rowcast._checkpoint c);
begin
    through := coalesce(through, case when checkpoint.lsn > mark then checkpoint.control_number end);
    return (
        select jsonb_build_object(
            'through', through,
            'unread_bytes', greatest(mark - checkpoint.lsn, 0),
            -- Null if no view is active. Those without keys are passes over all of a view's documents.
            'documents', (
                select sum(case when d.id is null then 0 else coalesce(size - done, 1) end)
                from rowcast._views v
                left join rowcast._dirty d
                    on d.reading_id = v.reading_id and ((origin ->> 'lsn')::pg_lsn > mark) is not true
                where v.reading_id is not null),
            'redactions', (select count(*) from rowcast._requests where endpoint_id is null),
            'failed', count(*) filter (where state = 'failed'),
            'waiting', count(*) filter (where state = 'retrying') + (
                select coalesce(sum(events), 0)
                from rowcast._waiting
                where through is null or (first_number <= through and delivered_through < through)))
        from rowcast._error_states
        where control_number <= through);
end $$;

-- Sends one event marked as a test through the daemon, and returns its correlation id.
create or replace function rowcast._test_endpoint(caller regrole, endpoint text, event text, data jsonb)
returns text
language plpgsql as $$
#variable_conflict use_variable
declare
    destination constant bigint := rowcast._endpoint_id(caller, endpoint);
    correlation_id constant text := 'test-' || gen_random_uuid();
    activation record;
    found_event record;
    shape rowcast._versions;
begin
    select e.name || '.' || a.event as event, a.legal_entity, a.version
    into activation
    from rowcast._activations a
    join rowcast._entities e on e.id = a.entity_id
    where a.endpoint_id = destination and a.active and (e.name || '.' || a.event = event) is not false
    order by a.event = 'altered', 1
    limit 1;
    event := coalesce(event, activation.event, 'rowcast.audit.test_endpoint');
    if jsonb_typeof(data) <> 'object' or octet_length(data::text) > 1048576 then
        perform rowcast._refuse('the payload is not a JSON object of at most 1 MB', 'Write it like {"id": 1}.');
    end if;
    found_event := rowcast._find_events(event, or_entity => false);
    perform rowcast._refuse(
        format('there is no event %L that you may see', event), 'rowcast.catalog lists them.', 'undefined_object')
    where activation.event is null
      and event <> 'rowcast.audit.test_endpoint'
      and not rowcast._holds(caller, 'manage_endpoints', 'view_catalog', 'activate', 'manage_security')
      and not exists (
          select
          from rowcast._assignments s
          where (s.entity_id, s.event) = (found_event.entity_id, found_event.events[1])
            and rowcast._acts_as(caller, s.role));
    event := (select name from rowcast._entities where id = found_event.entity_id) || '.' || found_event.events[1];
    shape := rowcast._pick_version(s, event, activation.version)
             from rowcast._entity_shapes s
             where s.id = found_event.entity_id;
    data := coalesce(data, (
        select coalesce(jsonb_object_agg(
            field ->> 'name',
            case coalesce(field #>> '{schema,format}', field #>> '{schema,type,0}', field #>> '{schema,type}')
                when 'integer' then '1'
                when 'number' then '1.5'
                when 'boolean' then 'true'
                when 'array' then '[]'
                when 'string' then '"sample"'
                when 'date' then to_jsonb(current_date)
                when 'date-time' then to_jsonb(now())
                when 'uuid' then to_jsonb(gen_random_uuid())
                else '{}'
            end), '{}')
        from jsonb_array_elements(shape.fields) field));
    perform rowcast._signal(
        'event',
        rowcast._addressed(jsonb_build_object(
            'entity_id', found_event.entity_id,
            'event', found_event.events[1],
            'version', shape.version,
            'legal_entity', activation.legal_entity,
            'correlation_id', correlation_id,
            'test', true), destination)::text,
        data::text);
    perform rowcast._audit(caller, 'test_endpoint', jsonb_build_object('endpoint', endpoint, 'event', event));
    return correlation_id;
end $$;

-- Null while the test is on its way, empty once it is confirmed, else why it is not.
create or replace function rowcast._test_outcome(caller regrole, endpoint text, correlation_id text, mark pg_lsn)
returns text
language plpgsql stable as $$
#variable_conflict use_variable
declare
    destination constant bigint := rowcast._endpoint_id(caller, endpoint);
    needle constant bytea := convert_to(correlation_id, 'UTF8');
    recently constant timestamptz := now() - interval '1 minute';
begin
    -- Any other text would let the caller search events that it may not read.
    if (correlation_id ~ '^test-[0-9a-f-]{36}$') is not true then
        perform rowcast._refuse('that is not the id of a test', 'Give what rowcast.test_endpoint returned.');
    end if;
    return case
        when not exists (select from rowcast._leader)
            then 'the daemon is not running, and sends the test when it starts'
        when (select lsn <= mark from rowcast._checkpoint) then null
        when exists (
            select from rowcast._backlog
            where endpoint_id = destination and stored_at > recently and position(needle in payload) > 0
        ) then (
            select concat('the endpoint is ', state, ': ' || reason)
            from rowcast._endpoint_states
            where name = endpoint and state <> 'ready')
        else coalesce((
            select cause
            from rowcast._errors r
            where r.endpoint = endpoint
              and control_number > rowcast._micros(recently)
              and position(needle in payload) > 0
            limit 1), '')
    end;
end $$;
