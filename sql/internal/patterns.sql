-- The calls that take a pattern, such as sales.*, in place of an entity. pattern_tables.sql keeps up with its tables.

-- Inside quotes, or in an entity's name, a star is a character like any other.
create or replace function rowcast._is_pattern(given text)
returns boolean
language sql stable
return coalesce(regexp_replace(given, '"[^"]*"', '', 'g') ~ '\*', false)
    and (not exists (select from rowcast._entities where name = given)
         or exists (select from rowcast._patterns where pattern = given));

-- In the one spelling that is stored. Letter case and quotes make no difference.
create or replace function rowcast._pattern(given text, needs_schema boolean default true)
returns text
language plpgsql immutable as $$
declare
    pattern constant text := lower(replace(trim(given), '"', ''));
begin
    if (pattern ~ '^([^.]+\.)?[^.]+$' and length(pattern) <= 200) is not true or needs_schema and pattern !~ '\.' then
        perform rowcast._refuse(
            format('%L is not a pattern', given), 'Write schema.table, with * for any characters, as in sales.*');
    end if;
    return case when pattern ~ '\.' then pattern else '*.' || pattern end;
end $$;

create or replace function rowcast._exclusions(given text[])
returns text[]
language sql immutable
return array(select distinct rowcast._pattern(name, needs_schema => false) from unnest(given) name order by 1);

create or replace function rowcast._like(pattern text)
returns text
language sql immutable
return replace(replace(replace(replace(pattern, '\', '\\'), '%', '\%'), '_', '\_'), '*', '%');

-- What patterns are matched with: the present name of each of the application's tables and views.
create or replace view rowcast._matched_names as
select c.oid as relation, lower(rowcast._default_name(n.nspname, c.relname) collate "default") as name,
       c.relkind in ('r', 'p') and not c.relispartition as is_table
from pg_class c
join pg_namespace n on n.oid = c.relnamespace
where c.relkind in ('r', 'p', 'v')
  and c.oid >= 16384
  and c.relpersistence <> 't'
  and n.nspname not in ('rowcast', 'information_schema');

create or replace function rowcast._matching_entities(pattern text)
returns setof rowcast._entities
language sql stable
begin atomic
    select e.*
    from rowcast._entities e
    left join rowcast._matched_names m on m.relation = e.relation
    where not e.business and coalesce(m.name, lower(e.name)) like rowcast._like(pattern);
end;

create or replace function rowcast._activate_pattern(caller regrole, given rowcast._patterns)
returns void
language plpgsql as $$
declare
    destination constant bigint := given.endpoint_id;
    before rowcast._patterns;
    is_last constant boolean := rowcast._postpone_publishing();
begin
    if not rowcast._holds(caller, 'activate') then
        perform rowcast._refuse(
            'a pattern takes the privilege activate', 'Name each table instead.', 'insufficient_privilege');
    end if;
    perform rowcast._require_slot();
    given.pattern := rowcast._pattern(given.pattern);
    perform from rowcast._endpoints where id = destination for key share;
    perform rowcast._lock_routing();
    select * into before from rowcast._patterns where (pattern, endpoint_id) = (given.pattern, destination);
    perform rowcast._refuse(
        format('%s is activated with %s %s, which this would drop', given.pattern, key, value),
        format('Give %s again, or clear it with ''{}''.', key))
    from jsonb_each(to_jsonb(before))
    where key in ('excluding', 'matching', 'matching_before', 'watch')
      and value not in ('null', '[]')
      and to_jsonb(given) -> key = 'null';
    insert into rowcast._patterns (
        pattern, endpoint_id, owner, active, excluding, events, legal_entity, matching, matching_before, watch)
    values (
        given.pattern, destination, nullif(caller, rowcast._installer()), given.active,
        rowcast._exclusions(given.excluding),
        array(select event from unnest(rowcast._table_events()) event where event = any (given.events)),
        given.legal_entity, nullif(given.matching, '{}'), nullif(given.matching_before, '{}'),
        nullif(given.watch, '{}'))
    on conflict (pattern, endpoint_id) do update
    set (owner, active, excluding, events, legal_entity, matching, matching_before, watch) = (
        excluded.owner, excluded.active, excluded.excluding, excluded.events, excluded.legal_entity, excluded.matching,
        excluded.matching_before, excluded.watch)
    returning * into given;
    perform rowcast._join_present_tables(given);
    perform rowcast._publish_postponed() where is_last;
end $$;

-- Covers every entity that matches, however it was activated. The stored patterns within this one stop too, and wider
-- ones come to exclude it. Returns how many activations matched.
create or replace function rowcast._deactivate_pattern(
    caller regrole, given text, endpoint text, events text[], legal_entity text, exactly boolean, removes boolean)
returns bigint
language plpgsql as $$
#variable_conflict use_variable
declare
    covering constant text := rowcast._pattern(given);
    destination constant bigint := rowcast._endpoint_id(caller, endpoint, 'activate');
    stopped constant text[] := rowcast._events(null, events);
    is_last constant boolean := rowcast._postpone_publishing();
    within bigint[];
    lanes rowcast._pattern_lanes[];
    matched bigint;
begin
    perform rowcast._lock_routing();
    within := array(
        select id
        from rowcast._patterns p
        where endpoint_id = destination
          and pattern like rowcast._like(covering)
          and (legal_entity is null and not exactly or p.legal_entity is not distinct from legal_entity));
    update rowcast._patterns p
    set (active, events) = (
        select p.active and count(*) > 0, coalesce(array_agg(event), p.events)
        from unnest(p.events) event
        where event <> all (stopped))
    where id = any (within);
    delete from rowcast._patterns where id = any (within) and removes and not active;
    perform rowcast._exclude_from_patterns(covering, destination) where events is null and legal_entity is null;
    lanes := array(select l from rowcast._pattern_lanes l where pattern_id = any (within));
    select coalesce(sum(case
        when removes then rowcast._remove_activation(caller, e.name, endpoint, events, legal_entity, exactly)
        else rowcast._deactivate(caller, e.name, endpoint, events, legal_entity, exactly) end), 0)
    into matched
    from rowcast._matching_entities(covering) e
    where exists (select from rowcast._activations where (entity_id, endpoint_id) = (e.id, destination));
    -- Those calls made each lane its entity's own.
    insert into rowcast._pattern_lanes select * from unnest(lanes) on conflict do nothing;
    if matched = 0 and within = '{}' then
        raise warning 'no activation of % to % matches, so nothing changed', given, endpoint;
    end if;
    perform rowcast._audit(caller, 'deactivate', jsonb_build_object(
        'entity', given, 'endpoint', endpoint, 'events', events, 'legal_entity', legal_entity));
    -- The daemon takes the tables out of the publication, a few at a time, so that no writer waits for all of them.
    perform set_config('rowcast.applying', '', true) where is_last;
    return matched;
end $$;

create or replace function rowcast._exclude_from_patterns(excluded text, destination bigint)
returns void
language plpgsql as $$
begin
    update rowcast._patterns
    set excluding = rowcast._exclusions(excluding || excluded)
    where endpoint_id = destination
      and excluded like rowcast._like(pattern)
      and excluded <> pattern
      and not exists (select from unnest(excluding) wider where excluded like rowcast._like(wider));
end $$;

-- The entities in levels. Each comes after those that its table refers to, except within a cycle.
create or replace function rowcast._parents_first(entities bigint[])
returns setof bigint[]
language plpgsql stable as $$
declare
    level bigint[];
begin
    while entities <> '{}' loop
        with rest as (
            select id, relation::oid from rowcast._entities where id in (select unnest(entities))
        ), links as (
            select distinct child.id as child, parent.id as parent
            from pg_constraint
            join rest child on child.relation = conrelid
            join rest parent on parent.relation = confrelid and parent.id <> child.id)
        select coalesce(
            nullif(array(select id from rest except select child from links order by 1), '{}'),
            array(select parent from links group by parent order by count(*) desc, parent limit 1))
        into level;
        return next level;
        entities := array(select unnest(entities) except select unnest(level));
    end loop;
end $$;

-- Each level is a group. Returns the id of the last to start.
create or replace function rowcast._backfill_pattern(
    caller regrole, pattern text, endpoint text, legal_entity text, matching jsonb)
returns bigint
language plpgsql as $$
declare
    destination constant bigint := rowcast._endpoint_id(caller, endpoint, 'activate');
    level bigint[];
    entity rowcast._entities;
    earlier bigint;
    started bigint;
begin
    for level in
        select *
        from rowcast._parents_first(array(
            select id
            from rowcast._matching_entities(rowcast._pattern(pattern)) e
            where relation is not null and exists (
                select
                from rowcast._activations
                where (entity_id, endpoint_id) = (e.id, destination)
                  and active
                  and event not in ('truncated', 'altered'))))
    loop
        earlier := (select coalesce(max(id), 0) from rowcast._backfills);
        for entity in select * from rowcast._entities where id in (select unnest(level)) order by id loop
            if rowcast._can_backfill(entity) then
                started := greatest(started, rowcast._backfill(caller, entity.name, endpoint, legal_entity, matching));
            else
                raise warning '% is left out, because it has no key by which to read it', entity.name;
            end if;
        end loop;
        with added as (
            select id
            from rowcast._backfills
            where id > earlier and endpoint_id = destination and entity_id in (select unnest(level)))
        update rowcast._backfills
        set group_id = (select min(id) from added)
        where id in (select id from added)
          and cardinality(level) > 1
          -- Under so low a limit, even four chunks of one row would keep live changes waiting.
          and not exists (
              select from rowcast._lane_limits where endpoint_id = destination and is_shared and events < 32);
    end loop;
    perform rowcast._refuse(
        format('nothing that matches %s and has a key is active for %s', pattern, endpoint),
        'Activate it first, so that no change is missed while its rows are sent.',
        'object_not_in_prerequisite_state')
    where started is null;
    return started;
end $$;

-- Gives these entities the limits of the patterns that they match, unless they have their own.
create or replace function rowcast._follow_limit_patterns(entities bigint[])
returns void
language plpgsql as $$
begin
    if not exists (select from rowcast._limit_patterns) then
        return;
    end if;
    insert into rowcast._limits as l (entity_id, endpoint_id, per, events, mode, pattern_id)
    select distinct on (e.id, p.endpoint_id, p.per) e.id, p.endpoint_id, p.per, p.events, p.mode, p.id
    from rowcast._entities e
    join rowcast._matched_names m on m.relation = e.relation
    join rowcast._limit_patterns p on m.name like rowcast._like(p.pattern)
    where e.id = any (entities)
    order by e.id, p.endpoint_id, p.per, length(p.pattern) desc, p.pattern
    on conflict (entity_id, endpoint_id, per) do update
    set (events, mode, pattern_id) = (excluded.events, excluded.mode, excluded.pattern_id)
    where l.pattern_id is not null;
    perform rowcast._signal('config', pg_current_xact_id()::text) where found;
end $$;
