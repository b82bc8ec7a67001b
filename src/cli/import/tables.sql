-- The tables that a connector captures, as JSON. $1 has its lists of regular expressions and its publication.
-- rowcast need not be installed. Names come first, so that each expression is compiled once.
with given as (
    select $1::jsonb as lists, p.oid as publication, p.pubname, p.puballtables, p.pubviaroot
    from (select) always
    left join pg_publication p on p.pubname = $1::jsonb ->> 'publication'
), tables as (
    select c.oid, nspname, relname, relkind, relreplident, nspname || '.' || relname as name
    from pg_class c
    join pg_namespace n on n.oid = relnamespace
    cross join given
    where relpersistence = 'p'
      and nspname !~ '^(pg_|information_schema$|rowcast$)'
      and relname <> 'spatial_ref_sys'
      and case when coalesce(pubviaroot, lists -> 'via_root' = 'true')
               then relkind in ('r', 'p') and not relispartition
               else relkind = 'r' end
    union all
    -- To see whether it would capture rowcast's own.
    select 0, 'rowcast', '_backlog', 'r', 'd', 'rowcast._backlog'
), chosen as (
    select t.*, p.attnames, p.rowfilter
    from tables t
    cross join given
    left join pg_publication_tables p on (p.pubname, schemaname, tablename) = (given.pubname, nspname, relname)
    where (p.pubname is not null or puballtables is not false)
      and nspname ~* coalesce(lists ->> 'schema.include.list', '')
      and name ~* coalesce(lists ->> 'table.include.list', '')
      and (nspname ~* (lists ->> 'schema.exclude.list')) is not true
      and (name ~* (lists ->> 'table.exclude.list')) is not true
)
select jsonb_build_object(
    'is_of_all_tables', (select puballtables from given),
    'others', array(select name from tables except select name from chosen),
    'idle_expressions', array(
        select list || ': ' || written
        from given, jsonb_to_recordset(lists -> 'expressions') expressions (list text, written text, whole text)
        where not case split_part(list, '.', 1)
            when 'schema' then exists (select from tables where nspname ~* whole)
            when 'table' then exists (select from tables where name ~* whole)
            else exists (
                select from tables t, pg_attribute where attrelid = t.oid and concat(name, '.', attname) ~* whole)
        end),
    'tables', array(
        select jsonb_build_object(
            'schema', nspname,
            'name', name,
            'quoted', format('%I.%I', nspname, relname),
            'has_full_identity', relreplident = 'f',
            'has_row_filter', rowfilter is not null,
            'has_relatives', relkind = 'r' and exists (select from pg_inherits where t.oid in (inhrelid, inhparent)),
            'columns', array(
                select jsonb_build_object(
                    'name', attname,
                    'is_key', exists (
                        select from pg_index
                        where indrelid = t.oid and (indisprimary or indisreplident) and attnum = any (indkey)),
                    'is_excluded', (path ~* (lists ->> 'column.exclude.list') or attname <> all (attnames)) is true,
                    'is_included', path ~* coalesce(lists ->> 'column.include.list', ''),
                    'mask', case
                        when typcategory <> 'S' then null
                        when path ~* (lists ->> 'redact') then 'redact'
                        when path ~* (lists ->> 'hash') then 'hash'
                    end)
                from pg_attribute
                join pg_type on pg_type.oid = atttypid
                cross join concat(name, '.', attname) path
                where attrelid = t.oid and attnum > 0 and not attisdropped and attgenerated = ''
                order by attnum))
        from chosen t, given
        order by nspname, relname))::text
