-- Sending a table's existing rows. src/capture/backfill.rs argues why they agree with the live changes.

-- An index's columns, with its operators. `term` is the column as those take it.
create or replace function rowcast._index_key(index pg_index)
returns table (place bigint, name name, type text, term text, less text, equal text, greater text)
language plpgsql stable as $$
begin
    return query
    select k.place, a.attname, base.type, format('t.%I::%s', a.attname, base.type), o.named[1], o.named[3], o.named[5]
    from unnest(index.indkey, index.indclass) with ordinality k (attnum, class, place)
    join pg_attribute a on a.attrelid = index.indrelid and a.attnum = k.attnum
    join pg_opclass c on c.oid = k.class and c.opcmethod = (select oid from pg_am where amname = 'btree')
    cross join format_type(rowcast._base_type(a.atttypid), -1) base (type)
    cross join lateral (
        select array_agg(format('operator(%s.%s)', oprnamespace::regnamespace, oprname) order by amopstrategy)
        from pg_amop
        join pg_operator p on p.oid = amopopr
        where (amopfamily, amoplefttype, amoprighttype) = (c.opcfamily, c.opcintype, c.opcintype)
    ) o (named)
    order by k.place;
end $$;

-- The columns by which a table is read in order, and by which the stream tells its rows apart.
create or replace function rowcast._reading_key(entity rowcast._entities)
returns table (place bigint, name name, type text, term text, less text, equal text, greater text)
language plpgsql stable as $$
begin
    return query
    select *
    from rowcast._index_key((
        select i
        from pg_index i
        where indrelid = entity.relation
          and indisvalid
          and (indisprimary or indexrelid = (rowcast._own_identity(entity.relation)).index)
        order by entity.old_row = 'key' and indisreplident desc, indisprimary desc
        limit 1));
end $$;

-- Changes whenever the key's order might.
create or replace function rowcast._key_signature(entity rowcast._entities)
returns text
language plpgsql stable as $$
begin
    if rowcast._is_view(entity.id) then
        return (
            select concat(reading_id, array(select place from rowcast._indexed_key(analysis)))
            from rowcast._views
            where entity_id = entity.id);
    end if;
    return (
        select string_agg(concat(k, attcollation::regcollation), ',' order by place)
        from rowcast._reading_key(entity) k
        join pg_attribute on attrelid = entity.relation and attname = k.name);
end $$;

create or replace function rowcast._can_backfill(entity rowcast._entities)
returns boolean
language plpgsql stable as $$
begin
    return rowcast._is_view(entity.id) or (
        select every(name in (select attname from rowcast._streamed_columns(entity.relation)))
        from rowcast._reading_key(entity)) is true;
end $$;

create or replace function rowcast._check_backfill(entity rowcast._entities, destination bigint, legal_entity text)
returns void
language plpgsql stable as $$
begin
    if entity.business or (select url like 'sql:%' from rowcast._endpoints where id = destination) then
        perform rowcast._refuse(
            'a backfill sends a table''s rows to an endpoint',
            'Business events and subscriptions have none.');
    end if;
    perform rowcast._require_table(entity), rowcast._require_followed(entity.id);
    if not rowcast._can_backfill(entity) then
        perform rowcast._refuse(
            format('%s has no key by which its rows can be read in order and told apart in its changes', entity.name),
            'Give it a primary key, with no WITHOUT OVERLAPS and, before PostgreSQL 18, no generated column.',
            'object_not_in_prerequisite_state');
    elsif not exists (
        select
        from rowcast._activations a
        where (entity_id, endpoint_id) = (entity.id, destination)
          and active
          and event not in ('truncated', 'altered')
          and (a.legal_entity = _check_backfill.legal_entity) is not false
    ) then
        perform rowcast._refuse(
            concat(entity.name, ' is not active for ', (select name from rowcast._endpoints where id = destination),
                   ' and ' || legal_entity),
            'Activate it first, so that no change is missed while its rows are sent.',
            'object_not_in_prerequisite_state');
    end if;
end $$;

-- An endpoint runs its first unfinished backfill, and beside it the next few of that one's group. The endpoints share
-- the daemon's four connections.
create or replace view rowcast._backfill_states as
select b.*,
       p.after,
       coalesce(p.rows_read, 0) as rows_read,
       coalesce(p.events, 0) as events,
       p.filtered is true as filtered,
       p.first_number, p.through, p.reason, p.rows_per_second, p.finished_at, at_once,
       case
           when p.finished_at is not null then 'done'
           when b.requested_state <> 'run' then b.requested_state
           when min(group_or_id) filter (where is_due) over (partition by b.endpoint_id) <> group_or_id
                or count(*) filter (where is_due) over (partition by b.endpoint_id, group_or_id order by b.id)
                    > at_once
               then 'queued'
           when p.is_failing then 'failing'
           else 'running'
       end as state
from rowcast._backfills b
left join rowcast._backfill_progress p using (id)
cross join (
    select greatest(4 / greatest(count(distinct endpoint_id), 1), 1)
    from rowcast._backfills
    left join rowcast._backfill_progress using (id)
    where requested_state = 'run' and finished_at is null) share (connections)
cross join lateral (
    select coalesce(b.group_id, b.id),
           b.requested_state = 'run' and p.finished_at is null,
           case when b.group_id is null then 1 else connections end) turn (group_or_id, is_due, at_once);

-- Returns the backfill's id; or that of the same one, resumed, if it is unfinished.
create or replace function rowcast._start_backfill(
    caller regrole, subject rowcast._entities, destination bigint, legal_entity text, matching jsonb)
returns bigint
language plpgsql as $$
#variable_conflict use_variable
declare
    target constant bigint := subject.id;
    started bigint;
begin
    update rowcast._backfills
    set requested_state = 'run'
    where id = (
        select min(b.id)
        from rowcast._backfill_states b
        where (b.entity_id, b.endpoint_id, b.legal_entity, b.matching)
              is not distinct from (target, destination, legal_entity, matching)
          and b.state not in ('done', 'cancelled')
          and b.key_signature = rowcast._key_signature(subject))
    returning id into started;
    if not found then
        insert into rowcast._backfills
            (entity_id, endpoint_id, legal_entity, matching, conditions, key_signature, read_by, rows_expected)
        select target, destination, legal_entity, matching,
               rowcast._conditions(subject, null, matching),
               rowcast._key_signature(subject),
               (select caller from pg_class where oid = subject.relation and relrowsecurity and relforcerowsecurity),
               coalesce(sum(greatest(c.reltuples::bigint, pg_stat_get_live_tuples(c.oid))), 0)
        from rowcast._tree(coalesce((select root from rowcast._views where entity_id = target), subject.relation)) t
        join pg_class c on c.oid = t.relation
        where t.is_leaf
        returning id into started;
    end if;
    return started;
end $$;

create or replace function rowcast._backfill(
    caller regrole, entity text, endpoint text, legal_entity text, matching jsonb)
returns bigint
language plpgsql as $$
#variable_conflict use_variable
declare
    destination constant bigint := rowcast._endpoint_id(caller, endpoint, 'activate');
    subject rowcast._entities;
    started bigint;
begin
    if rowcast._is_pattern(entity) then
        return rowcast._backfill_pattern(caller, entity, endpoint, legal_entity, matching);
    end if;
    subject := rowcast._entity(rowcast._entity_id(entity));
    perform rowcast._check_backfill(subject, destination, legal_entity);
    perform rowcast._require_events(caller, subject.id, '{}', legal_entity);
    perform rowcast._refuse(
        format('%s cannot be filtered by %I: events do not carry it', entity, attname),
        'Filter by another column.')
    from pg_attribute
    where attrelid = subject.relation
      and attname = any (rowcast._matched_columns(matching))
      and (attname = any (rowcast._hidden_columns(subject))
           or attnum not in (select attnum from rowcast._streamed_columns(subject.relation)));
    started := rowcast._start_backfill(caller, subject, destination, legal_entity, matching);
    perform rowcast._generate_reader(b, subject)
    from rowcast._backfills b
    where b.id = started and not rowcast._is_view(subject.id);
    perform rowcast._wake_daemon(), rowcast._audit(caller, 'backfill', jsonb_build_object(
        'id', started, 'entity', entity, 'endpoint', endpoint,
        'legal_entity', legal_entity, 'matching', matching::text));
    return started;
end $$;

create or replace function rowcast._steer_backfill(caller regrole, target bigint, call text, wanted text)
returns void
language plpgsql as $$
declare
    state constant text := (
        select b.state
        from rowcast._backfill_states b
        join rowcast._endpoints p on p.id = b.endpoint_id
        where b.id = target and (rowcast._holds(caller, 'activate') or rowcast._acts_as(caller, p.owner)));
begin
    if state is null then
        perform rowcast._refuse(
            format('there is no backfill %s', target),
            'rowcast.backfills lists them.',
            'undefined_object');
    elsif state in ('done', 'cancelled') and wanted <> 'cancelled' then
        perform rowcast._refuse(
            format('backfill %s is %s', target, state),
            'Start another.',
            'object_not_in_prerequisite_state');
    end if;
    update rowcast._backfills
    set requested_state = wanted
    where id = target;
    perform rowcast._wake_daemon(), rowcast._audit(caller, call, jsonb_build_object('id', target));
end $$;

create or replace function rowcast._pause_backfill(caller regrole, id bigint)
returns void
language sql
return rowcast._steer_backfill(caller, id, 'pause_backfill', 'paused');

create or replace function rowcast._resume_backfill(caller regrole, id bigint)
returns void
language sql
return rowcast._steer_backfill(caller, id, 'resume_backfill', 'run');

create or replace function rowcast._cancel_backfill(caller regrole, id bigint)
returns void
language sql
return rowcast._steer_backfill(caller, id, 'cancel_backfill', 'cancelled');

-- For when changes may go unsent: the rows that a backfill has already read could then be stale.
create or replace function rowcast._cancel_backfills(target bigint, only_inactive boolean)
returns void
language plpgsql as $$
begin
    update rowcast._backfills b
    set requested_state = 'cancelled'
    where entity_id = coalesce(target, entity_id)
      and requested_state <> 'cancelled'
      and not exists (select from rowcast._backfill_progress p where p.id = b.id and finished_at is not null)
      and not (only_inactive and exists (
          select
          from rowcast._activations a
          where (a.entity_id, a.endpoint_id) = (b.entity_id, b.endpoint_id)
            and active
            and event not in ('truncated', 'altered')));
end $$;
