create or replace view rowcast._error_states as
select r.*, case when r.next_attempt_at is null or p.id is null then 'failed' else 'retrying' end as state, p.owner
from rowcast._errors r left join rowcast._endpoints p on p.name = r.endpoint and not p.removed;

create or replace view rowcast.errors with (security_barrier) as
select r.id, r.endpoint, e.name as entity, r.event, r.legal_entity, r.control_number, r.state,
       r.cause, r.attempts, r.first_attempt_at, r.last_attempt_at, r.next_attempt_at,
       case when e.id is null or rowcast._may_read_entity(e.name, e.business, e.relation) then convert_from(r.payload, 'UTF8')::json end as payload
from rowcast._error_states r
left join rowcast._entities e on e.id = r.entity_id
where (select rowcast._holds('manage_endpoints')) or rowcast._acts_as(r.owner);

-- How the error log is searched, in any collation. Without a search everything matches.
create or replace function rowcast._mentions(search text, cause text, event text default null) returns boolean language sql stable
return search is null or strpos(lower(concat(event, ' ', cause) collate "C"), lower(search collate "C")) > 0;

-- The ids of the newest entries below `below` that match, and where to go on if there may be more.
-- It looks at a bounded number of entries, so that it answers at once however large the log is.
create or replace function rowcast._error_page(endpoint text, search text, below bigint, most integer, out ids bigint[], out older bigint)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
#variable_conflict use_variable
declare
    newest constant bigint := (select max(id) from rowcast._errors where id < coalesce(below, 9e18::bigint));
    oldest constant bigint := newest - 50000;
    own constant text[] := case when not rowcast._holds('manage_endpoints')
                                then array(select name from rowcast._endpoints where not removed and rowcast._acts_as(owner)) end;
begin
    ids := array(select r.id from rowcast._errors r
                 where r.id between oldest and newest and (r.endpoint = endpoint) is not false and (r.endpoint = any (own)) is not false
                   and rowcast._mentions(search, r.cause, r.event)
                 order by r.id desc limit most);
    older := coalesce(ids[most], oldest);
    older := case when older > (select min(id) from rowcast._errors) then older end;
end $$;

create or replace function rowcast._own_errors(ids bigint[]) returns bigint[] language plpgsql stable as $$
begin
    return case when rowcast._holds('manage_endpoints') then ids
                else array(select id from rowcast._error_states where id = any (ids) and rowcast._acts_as(owner)) end;
end $$;

-- An endpoint that is activated for single legal entities takes no other's values by a resend either.
create or replace function rowcast._check_tenancy(ids bigint[], target bigint, destination bigint) returns void language plpgsql stable as $$
declare
    tenants constant text[] := array(select legal_entity from rowcast._activations where endpoint_id = destination and legal_entity is not null);
    entity constant rowcast._entities := (select e from rowcast._entities e where id = target);
begin
    if tenants = '{}' or exists (select from rowcast._activations where (endpoint_id, entity_id) = (destination, target) and legal_entity is null) then
        return;
    end if;
    perform rowcast._refuse(format('error %s may hold values of a legal entity that its endpoint is not activated for', r.id),
        'Resend it to an endpoint for all legal entities, or discard it.', 'insufficient_privilege')
    from rowcast._errors r
    where r.id = any (ids) and case
        when r.legal_entity is null then entity.legal_entity_column is not null and r.event !~ '\.(truncated|backfilled)$'
        when r.legal_entity <> all (tenants) then true
        -- A row that moved shows its former legal entity's values. A pinned version may hide whose they are.
        when r.event like '%.updated' and not entity.business
        then coalesce(convert_from(r.payload, 'UTF8')::json -> 'before' ->> entity.legal_entity_column <> all (tenants),
                      r.endpoint <> (select name from rowcast._endpoints where id = destination)) end;
end $$;

-- Gives logged events the legal entity and the version that they lacked, now that the entity may be mended.
create or replace function rowcast._complete_errors(ids bigint[], target bigint) returns void language plpgsql as $$
declare
    company_column constant name := (select legal_entity_column from rowcast._entities where id = target);
    logged rowcast._errors;
    company text;
    old_bytes integer;
begin
    for logged in select * from rowcast._errors where id = any (ids)
                  and (unfilled_version is not null or company_column is not null and legal_entity is null and attempts = 0) loop
        company := coalesce(logged.legal_entity, convert_from(logged.payload, 'UTF8')::json -> 'data' ->> company_column);
        if company is distinct from logged.legal_entity then
            logged.payload := convert_to((convert_from(logged.payload, 'UTF8')::jsonb || jsonb_build_object('legal_entity', company))::text, 'UTF8');
        end if;
        old_bytes := (select pg_column_size(payload) from rowcast._errors where id = logged.id);
        update rowcast._errors
        set legal_entity = company, unfilled_version = null,
            payload = case when unfilled_version is null then logged.payload else rowcast._reshape(logged) end
        where id = logged.id;
        insert into rowcast._usage (bytes) select pg_column_size(payload) - old_bytes from rowcast._errors where id = logged.id;
    end loop;
end $$;

-- Sends logged events again, to their own endpoint or another. Returns how many were in the log.
create or replace function rowcast.resend(ids bigint[], endpoint text default null) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
#variable_conflict use_variable
declare
    own constant bigint[] := rowcast._own_errors(ids);
    lane record;
    destination bigint;
    attempts_allowed integer;
    resent bigint := rowcast._resend_messages(own, endpoint);
begin
    for lane in select coalesce(endpoint, r.endpoint) as endpoint, r.entity_id, array_agg(r.id) as ids
                from rowcast._errors r where r.id = any (own) and r.entity_id is not null group by 1, 2 loop
        destination := rowcast._endpoint_id(lane.endpoint);
        perform rowcast._require_read(lane.entity_id), rowcast._complete_errors(lane.ids, lane.entity_id);
        perform rowcast._check_tenancy(lane.ids, lane.entity_id, destination);
        attempts_allowed := rowcast._attempts(destination);
        update rowcast._errors r set endpoint = lane.endpoint, next_attempt_at = now(), attempts_left = attempts_allowed
        where r.id = any (lane.ids);
        resent := resent + cardinality(lane.ids);
    end loop;
    perform rowcast._audit('resend', jsonb_build_object('events', resent, 'first_ids', ids[:100], 'endpoint', endpoint)), rowcast._wake_daemon();
    return resent;
end $$;

create or replace function rowcast.resend(id bigint, endpoint text default null) returns bigint
language sql security definer set search_path = pg_catalog, pg_temp
return rowcast.resend(array[id], endpoint);

create or replace function rowcast.discard(ids bigint[]) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    own constant bigint[] := rowcast._own_errors(ids);
    discarded bigint;
begin
    delete from rowcast._errors where id = any (own);
    get diagnostics discarded = row_count;
    perform rowcast._audit('discard', jsonb_build_object('events', discarded, 'first_ids', ids[:100])), rowcast._wake_daemon();
    return discarded;
end $$;

create or replace function rowcast.discard(id bigint) returns bigint
language sql security definer set search_path = pg_catalog, pg_temp
return rowcast.discard(array[id]);
