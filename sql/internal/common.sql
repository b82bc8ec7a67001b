-- The routines of this folder have no grants. They run inside the boundary, whose search_path they inherit, and those
-- that depend on who asks take that role as `caller`.

-- "Did you mean", if one of the known words shares most of its letter pairs with the given one.
create or replace function rowcast._suggestion(given text, known text[])
returns text
language sql immutable
return (
    select format('Did you mean %s? ', word)
    from unnest(known) word, lateral (
        select count(*) filter (where strpos('^' || word || '$', substr('^' || lower(given) || '$', at, 2)) > 0)
               / (greatest(length(given), length(word)) + 1.0)
        from generate_series(1, least(length(given), 100) + 1) at) shared (share)
    where share >= 0.5
    order by share desc
    limit 1);

create or replace function rowcast._time(micros bigint)
returns timestamptz
language sql stable
return to_timestamp(micros / 1000000) + (micros % 1000000) * interval '1 microsecond';
