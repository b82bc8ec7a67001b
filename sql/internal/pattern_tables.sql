-- Keeps a pattern's tables activated as they come and go: in the DDL's own transaction, or else at the daemon's check.
--
-- Invariant: a table that matches has a lane of the pattern's, or activations of its own, or a row in _left_out that
-- says why not. One that joins after the pattern was activated has its rows sent, so nothing of it is missed.

-- A table that inherits from one that matches is part of that one's entity.
create or replace function rowcast._pattern_tables(pattern rowcast._patterns, among oid[])
returns setof oid
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
declare
    wanted constant text := rowcast._like(pattern.pattern);
    unwanted constant text[] := array(select rowcast._like(name) from unnest(pattern.excluding) name);
begin
    return query
    select relation
    from rowcast._matched_names m
    where (among is null or relation = any (among))
      and is_table
      and name like wanted
      and name not like all (unwanted)
      and case when relation in (select inhrelid from pg_inherits) then not exists (
              select
              from rowcast._matched_names above
              where above.relation = any (rowcast._ancestors(array[m.relation]))
                and above.name like wanted
                and above.name not like all (unwanted))
          else true end
    order by relation;
end $$;

-- Changes with most of what can keep a table out.
create or replace function rowcast._joining_digest(pattern rowcast._patterns, relation oid)
returns text
language plpgsql stable as $$
declare
    owner constant regrole := coalesce(pattern.owner, rowcast._installer());
begin
    return (
        select md5(concat(
            c.xmin, pg_has_role(relowner, 'usage'), rowcast._may_read(owner, relation), rowcast._privileges_of(owner),
            array(select xmin from pg_attribute where attrelid = c.oid order by attnum),
            array(select xmin from pg_index where indrelid = c.oid order by indexrelid),
            array(select edition from rowcast._other_publications(c.oid) order by 1),
            (select xmin from rowcast._entities e where e.relation = c.oid)))
        from pg_class c
        where oid = relation);
end $$;

-- The tables that match, have no activation for the endpoint, and have not been tried as they are.
create or replace function rowcast._newcomers(pattern rowcast._patterns, among oid[])
returns setof oid
language plpgsql stable as $$
begin
    return query
    select candidate
    from (
        select rowcast._pattern_tables(pattern, among)
        except
        select e.relation
        from rowcast._entities e
        where (among is null or e.relation = any (among::regclass[]))
          and exists (select from rowcast._activations where (entity_id, endpoint_id) = (e.id, pattern.endpoint_id))
    ) unserved (candidate)
    left join rowcast._left_out l on (l.pattern_id, l.relation) = (pattern.id, candidate)
    where l.digest is null or l.digest <> rowcast._joining_digest(pattern, candidate)
    order by l.relation is not null, candidate;
end $$;

create or replace function rowcast._keyless_head(entity rowcast._entities, destination bigint, truncates boolean)
returns text
language plpgsql as $$
begin
    return (
        select jsonb_build_object(
            'endpoint_id', destination, 'entity_id', entity.id, 'conditions', '[]'::jsonb, 'truncates', truncates,
            'columns', coalesce(jsonb_agg(jsonb_build_array(attname, atttypid::bigint) order by attnum), '[]'),
            'description', rowcast._describe(entity.relation, array_agg(atttypid)))
        from rowcast._streamed_columns(entity.relation));
end $$;

-- A function that the table's owner chose may run when a query on it is planned, so this reads with that role's rights.
create or replace function rowcast._send_keyless_rows(entity rowcast._entities, head text)
returns void
language plpgsql as $$
declare
    owner constant regrole := (select relowner from pg_class where oid = entity.relation);
    reader constant text := 'rows_' || entity.id;
begin
    perform set_config('rowcast.reconciling', 'on', true);
    perform rowcast._generate_definer(
        format('%s(integer, integer, runs_as name)', reader),
        'setof record',
        'set search_path = pg_catalog, pg_temp set row_security = off ' || rowcast._stream_text_settings(),
        format('return query select row(t.*)::text from (select %s from %s t) t;',
               (select string_agg(value, ', ') from rowcast._chunk_columns(entity)), entity.relation),
        owner);
    perform rowcast._signal('rows', head, string_agg(line, ''))
    from (
        select line, sum(octet_length(line)) over (rows unbounded preceding) / 262144 as part
        from rowcast._answer_to(
            format('select * from rowcast_handlers.%s($1, $2, %L) as answer (line text)',
                   reader, pg_get_userbyid(owner)),
            0, 0) answer (line text)) parts
    group by part;
    execute format('drop function rowcast_handlers.%s', reader);
    perform set_config('rowcast.reconciling', '', true);
end $$;

-- Rows without a key can only be sent while their table is locked, so its size is bounded unless nobody can be waiting.
create or replace function rowcast._send_present_rows(
    owner regrole, entity rowcast._entities, destination bigint, is_new boolean)
returns void
language plpgsql as $$
declare
    bytes constant bigint := (select sum(pg_relation_size(relation)) from rowcast._tree(entity.relation));
    -- A mirror may then have rows that are gone, which `backfilled` or `truncated` tells it to drop.
    was_sent constant boolean := (select count(*) > 1 from rowcast._switches where entity_id = entity.id);
begin
    if rowcast._can_backfill(entity) then
        perform rowcast._start_backfill(owner, entity, destination, null, null) where bytes > 0 or was_sent;
        return;
    end if;
    perform rowcast._signal('rows', rowcast._keyless_head(entity, destination, truncates => true)) where was_sent;
    if bytes = 0 or not exists (select from rowcast._streamed_columns(entity.relation)) then
        return;
    elsif bytes > (case when is_new then 1 << 30 else 32 << 20 end) then
        insert into rowcast._stale_lanes
        select destination, entity.id, 'it joined a pattern with too many rows to send without a key',
               coalesce(max(id), 0)
        from rowcast._backfills;
    elsif is_new or current_setting('transaction_isolation') = 'read committed' then
        perform rowcast._lock_table(entity.relation, 'share', 1);
        perform rowcast._send_keyless_rows(entity, rowcast._keyless_head(entity, destination, truncates => false));
    else
        raise serialization_failure using message = 'the daemon has yet to read its rows';
    end if;
end $$;

-- `arrival` is `new` for a table that this transaction has made, `later` for any other that comes after the pattern,
-- and null for one that was there. Returns false if the table is left out; all else is then undone.
create or replace function rowcast._join(pattern rowcast._patterns, candidate oid, arrival text default null)
returns boolean
language plpgsql as $$
declare
    owner constant regrole := coalesce(pattern.owner, rowcast._installer());
    target bigint;
    remedy text;
begin
    perform rowcast._check_table(candidate);
    perform rowcast._pass_on_private_columns(e, candidate)
    from rowcast._entities e
    where relation = any (rowcast._ancestors(array[candidate])::regclass[]) and arrival is not null;
    target := rowcast._table_entity_id(candidate);
    update rowcast._activations set active = false where (entity_id, endpoint_id) = (target, pattern.endpoint_id);
    perform rowcast._save_activation(
        owner, target, pattern.endpoint_id, pattern.events, pattern.legal_entity, pattern.matching,
        pattern.matching_before, pattern.watch);
    if (rowcast._entity(target)).relation <> candidate then
        perform rowcast._refuse('its name belongs to the entity of another table', 'Run: rowcast recover');
    end if;
    delete from rowcast._activations where (entity_id, endpoint_id) = (target, pattern.endpoint_id) and not active;
    insert into rowcast._pattern_lanes values (target, pattern.endpoint_id, pattern.id);
    delete from rowcast._left_out where (pattern_id, relation) = (pattern.id, candidate);
    if arrival is not null then
        perform rowcast._publish_postponed(attempts => 1), rowcast._postpone_publishing();
        perform rowcast._send_present_rows(owner, rowcast._entity(target), pattern.endpoint_id, arrival = 'new');
    end if;
    return true;
exception when others then
    get stacked diagnostics remedy = pg_exception_hint;
    insert into rowcast._left_out as l
    values (pattern.id, candidate, concat(sqlerrm, '. ' || nullif(remedy, '')),
            case when not rowcast._is_passing(sqlstate) then rowcast._joining_digest(pattern, candidate) end)
    on conflict (pattern_id, relation) do update
    set (cause, digest) = (excluded.cause, excluded.digest);
    return false;
end $$;

create or replace function rowcast._leave(lane rowcast._pattern_lanes)
returns void
language plpgsql as $$
begin
    delete from rowcast._pattern_lanes where (entity_id, endpoint_id) = (lane.entity_id, lane.endpoint_id);
    delete from rowcast._activations where (entity_id, endpoint_id) = (lane.entity_id, lane.endpoint_id);
    perform rowcast._withdraw(lane.entity_id);
end $$;

-- For a pattern that has just been stored. Publishing must be postponed.
create or replace function rowcast._join_present_tables(pattern rowcast._patterns)
returns void
language plpgsql as $$
declare
    lane record;
begin
    delete from rowcast._left_out where pattern_id = pattern.id;
    for lane in
        select l as row, e.relation, e.relation in (select rowcast._pattern_tables(pattern, null)) as matches
        from rowcast._pattern_lanes l
        join rowcast._entities e on e.id = l.entity_id
        where l.pattern_id = pattern.id
    loop
        perform rowcast._leave(lane.row)
        where not (pattern.active and lane.matches is true and rowcast._join(pattern, lane.relation));
    end loop;
    perform rowcast._join(pattern, candidate) from rowcast._newcomers(pattern, null) candidate where pattern.active;
    for lane in select relation::regclass, cause from rowcast._left_out where pattern_id = pattern.id order by 1 loop
        raise warning '% is left out: %', lane.relation, lane.cause;
    end loop;
end $$;

-- The entity goes to the table that now has its name. Its former table, which may match under its new name, keeps its
-- private columns.
create or replace function rowcast._hand_over(entity rowcast._entities)
returns void
language plpgsql as $$
begin
    perform rowcast._follow_name(entity);
    if (rowcast._entity(entity.id)).relation is distinct from entity.relation then
        perform rowcast._pass_on_private_columns(entity, entity.relation) where entity.relation is not null;
        -- The daemon records this if the guard could not get here.
        delete from rowcast._gaps where (entity_id, code) = (entity.id, 'table_replaced');
    end if;
end $$;

-- Ends the lanes whose table is gone, no longer matches, or has lost its name to another. Must come before these tables
-- are repaired, which would record a gap. Returns them.
create or replace function rowcast._leave_patterns(among oid[])
returns oid[]
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    lane record;
    left_tables oid[] := '{}'::oid[];
begin
    for lane in
        with lanes as (
            select l, e
            from rowcast._pattern_lanes l
            join rowcast._entities e on e.id = l.entity_id
            where among is null
               or e.relation = any (among::regclass[])
               or e.table_names && array(select relname from pg_class where oid = any (among))
        ), matching as materialized (
            select p.id, rowcast._pattern_tables(p, array(select (e).relation::oid from lanes)) as relation
            from rowcast._patterns p
            where p.id in (select (l).pattern_id from lanes))
        select l as row, e as entity
        from lanes
        left join matching m on (m.id, m.relation) = ((l).pattern_id, (e).relation::oid)
        where case
            when m.id is null then true
            -- Whoever activated it by its name decides, with recover, which table it follows.
            when rowcast._replacement(e) is not null then not exists (
                select
                from rowcast._activations a
                left join rowcast._pattern_lanes using (entity_id, endpoint_id)
                where a.entity_id = (e).id and a.active and pattern_id is null) end
    loop
        perform from rowcast._installation for no key update;
        -- Tells its consumers.
        perform rowcast._switch((lane.entity).id) from rowcast._note_names((lane.entity).id);
        perform rowcast._leave(lane.row);
        perform rowcast._hand_over(e)
        from rowcast._entity((lane.entity).id) e
        where rowcast._replacement(e) is not null and not rowcast._is_active(e.id);
        left_tables := left_tables || (lane.entity).relation::oid;
    end loop;
    return left_tables;
exception when lock_not_available then
    return '{}'::oid[];
end $$;

-- Returns whether there is more to do at once. A table that has joined stays locked until the commit.
create or replace function rowcast._join_patterns(among oid[], arrival text, deadline timestamptz default 'infinity')
returns boolean
language plpgsql as $$
declare
    pattern rowcast._patterns;
    candidate oid;
begin
    for pattern in select * from rowcast._patterns where active order by length(_patterns.pattern) desc, id loop
        for candidate in select rowcast._newcomers(pattern, among) loop
            exit when exists (select from rowcast._stream_gaps);
            perform from rowcast._installation for no key update;
            perform rowcast._postpone_publishing();
            perform rowcast._join(pattern, candidate, arrival), set_config('rowcast.applying', '', true);
            if clock_timestamp() > deadline then
                return true;
            end if;
        end loop;
        delete from rowcast._left_out
        where pattern_id = pattern.id
          and among is null
          and relation not in (select rowcast._pattern_tables(pattern, null));
    end loop;
    return false;
exception when lock_not_available then
    return false;
end $$;

create or replace view rowcast._pattern_findings (severity, code, message, remedy) as
select 'warning', 'table_left_out',
       format('%s matches %s and is not sent to %s: %s', c.oid::regclass, p.pattern, e.name, rtrim(l.cause, '.;')),
       'It joins by itself once that is mended. Or name it in the pattern''s excluding.'
from rowcast._left_out l
join pg_class c on c.oid = l.relation
join rowcast._patterns p on p.id = l.pattern_id and p.active
join rowcast._endpoints e on e.id = p.endpoint_id
where not exists (
    select
    from rowcast._activations a
    join rowcast._entities own on own.id = a.entity_id
    where own.relation = c.oid and a.endpoint_id = e.id);
