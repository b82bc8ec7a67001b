-- A user's objects, which stand on every column of every public view.
create schema reports;
do $$
declare
    query constant text := (
        select string_agg(format('select %L as name, count(r::text) from (select * from rowcast.%1$I) r', viewname),
            ' union all ')
        from pg_views where schemaname = 'rowcast' and viewname !~ '^_');
begin
    execute format('create view reports.sizes as %s', query);
    execute format(
        'create function reports.sizes_atomic() returns table (name text, count bigint) begin atomic %s; end',
        query);
    execute format(
        'create function reports.sizes_plpgsql() returns table (name text, count bigint) language plpgsql as %L',
                   format('#variable_conflict use_column%sbegin return query %s; end', E'\n', query));
end $$;

create function reports.close_deal(key text) returns void
begin atomic
    select rowcast.set_context(correlation_id => 'from-a-report');
    select rowcast.raise('Sales.Deal.Closed', '{"amount": 1}', key);
end;
