-- What a call does once an entity is to be sent, or no longer.

-- Refuses a table that cannot be published as its entity asks.
create or replace function rowcast._check_publishable(entity rowcast._entities)
returns void
language plpgsql stable as $$
declare
    obstacles record;
    stranger record;
    relatives oid[];
    overlap regclass;
begin
    select t.relation, c.relowner::regrole as owner
    into stranger
    from rowcast._tree(entity.relation) t
    join pg_class c on c.oid = t.relation
    where not pg_has_role(c.relowner, 'usage');
    if found then
        perform rowcast._refuse(
            format('role %I must inherit from the owner of %s to publish it', current_user, stranger.relation),
            case
                when (select rolsuper from pg_roles where oid = stranger.owner) then format(
                    'Its owner is a superuser. Run: ALTER TABLE %s OWNER TO %I;',
                    stranger.relation, current_user
                )
                when (select rolinherit from pg_roles where rolname = current_user)
                    then format('Run: GRANT %s TO %I;', stranger.owner, current_user)
                else format(
                    'Run: ALTER ROLE %2$I INHERIT; REVOKE %1$s FROM %2$I; GRANT %1$s TO %2$I;',
                    stranger.owner, current_user
                )
            end,
            'insufficient_privilege'
        );
    end if;
    relatives := array_remove(
        rowcast._lineage(entity.relation) || array(
            select relation::oid from rowcast._tree(entity.relation) where not is_inheritor),
        entity.relation::oid
    );
    select relation into overlap from rowcast._memberships where relation::oid = any (relatives);
    obstacles := rowcast._obstacles(entity.relation);
    if overlap is not null then
        perform rowcast._refuse(
            format('%s shares rows with %s, which is activated', entity.relation, overlap),
            'Activate a partitioned table or its partitions, not both.'
        );
    -- The subscription's need is no choice of the caller's, and the table does have a key.
    elsif entity.old_row = 'full' and obstacles.to_full like 'a subscription %' and obstacles.to_key is null then
        raise warning '% sends keys instead of old rows, because %', entity.name, obstacles.to_full;
    elsif entity.old_row = 'full' and obstacles.to_full is not null then
        perform rowcast._refuse(
            format('full old rows would make updates and deletes fail: %s', obstacles.to_full),
            format('Send keys instead: select rowcast.set_entity(%L, old_row => ''key'');', entity.name),
            'object_not_in_prerequisite_state'
        );
    elsif entity.old_row = 'key' and obstacles.to_key is not null then
        perform rowcast._refuse(
            format('publishing would make updates and deletes fail: %s', obstacles.to_key),
            'Give it a primary key that is not deferrable and REPLICA IDENTITY DEFAULT, or use old_row => ''full''.',
            'object_not_in_prerequisite_state'
        );
    end if;
end $$;

create or replace function rowcast._publish(caller regrole, target bigint)
returns void
language plpgsql as $$
declare
    entity rowcast._entities;
begin
    perform rowcast._lock_routing(), rowcast._follow_view(target);
    select * into entity from rowcast._entities where id = target;
    if entity.business then
        perform rowcast._require_read(caller, target), rowcast._switch(target);
        return;
    end if;
    perform rowcast._require_table(entity), rowcast._require_read(caller, target), rowcast._check_filters(entity);
    perform rowcast._check_view_masks(entity);
    perform rowcast._refuse(
        format('the changes of %s are events of %s, which it inherits from', entity.relation, parent.name),
        'Use that entity.')
    from rowcast._inheritors i
    join rowcast._entities parent on parent.id = i.entity_id
    where i.relation = entity.relation and not (rowcast._is_active(target) and rowcast._holds(caller, 'activate'));
    perform rowcast._check_publishable(e)
    from rowcast._entities e
    where id = any (coalesce(
        (select array_agg(source_id) from rowcast._view_sources where entity_id = target), array[target]));
    if rowcast._is_postponed(target) then
        perform rowcast._keep_version(entity);
    else
        perform rowcast._put_in_order(target, 6);
        perform rowcast._require_followed(target);
    end if;
end $$;

create or replace function rowcast._put_in_order(target bigint, lock_attempts integer)
returns void
language plpgsql as $$
declare
    -- A table that is activated leaves the entity of the one that it inherits from, and goes back afterwards.
    above constant bigint[] := array(
        select e.id
        from rowcast._entities own
        join rowcast._entities e on e.relation::oid = any (rowcast._ancestors(array[own.relation::oid]))
        where own.id = target and e.membership is not null);
    is_inheritor constant boolean := exists (
        select from rowcast._inheritors join rowcast._entities e using (relation) where e.id = target);
    former_reading constant bigint := (select reading_id from rowcast._views where entity_id = target);
begin
    perform rowcast._reconcile(id, lock_attempts), rowcast._switch(id)
    from unnest(case when is_inheritor then above || target else target || above end) id;
    perform rowcast._note_checked(target);
    perform rowcast._read_ahead(reading_id, is_new => reading_id is distinct from former_reading)
    from rowcast._views
    where entity_id = target;
end $$;

-- Stops routing at once. If the table is busy, the daemon takes it out of the publication later.
create or replace function rowcast._withdraw(target bigint)
returns void
language plpgsql as $$
begin
    perform rowcast._lock_routing();
    begin
        perform rowcast._put_in_order(target, 3) where not rowcast._is_postponed(target);
    exception when lock_not_available or undefined_object then
        null;
    end;
    perform rowcast._switch(target), rowcast._cancel_backfills(target, only_inactive => true);
end $$;
