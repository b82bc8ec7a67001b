-- Seeded changes to the tables of debezium_types.sql.
select setseed(0.18);

insert into scalars
select n, n % 2 = 0, r * 30000 - 15000, r * 4e9 - 2e9, r * 9e18 - 4e18, (r * 4e9)::bigint, r * 1000 - 500,
    (r - 0.5) * 10 ^ (n - 20),
       r * 2e6 - 1e6, r * 1e6, round((r * 2000 - 1000)::numeric, n % 7), (r * 2000 - 500)::numeric,
       md5(r::text) || E' "é\\\n\t😀', left(md5(n::text), 9), 'ab', 'x',
       format('{"b": %s,  "a": [true, null]}', n)::json, jsonb_build_object('z', 'é"', 'k', n), '<a>b</a>',
           md5(n::text)::uuid,
       decode(md5(r::text), 'hex'), (n % 2)::bit(1), (n * 37)::bit(11), n::bit(13), n::bit(9),
       at, at::time, at::time, at::time, at::time::text::timetz at time zone interval '5:30',
       at, at, at, at, at, at, at, make_interval(n, n % 12, 0, n, -n, 2, n * 1.25),
       '10.0.0.0'::inet + n, '10.1.0.0/16', '08:00:2b:01:02:03', '08:00:2b:01:02:03:04:05',
       int4range(n, n * 2 + 1), int8range(null, n), numrange(n, n + 1.5), tsrange(at, null),
       tstzrange(at, at + '1 day'),
       daterange(at::date, at::date + n),
       point(r, -n), to_tsvector('simple', 'fat cats ' || n), (enum_range(null::mood))[n % 3 + 1], r * 100, 'w' || n,
       'MiXed', hstore('k', n::text), 'a.b.c',
       row(n, 'x')::pair, '0/1', '(1,1),(0,0)', '{[1,2)}'
from (select n, random() as r, '1965-01-01'::timestamp + random() * interval '30000 days' as at
    from generate_series(1, 40) n) seeds;

insert into scalars (id) values (41);
insert into scalars (id, single, double, fixed, loose, round, cash, words, doc, docb, bytes, bits, some_bits, clock,
    stamp, zoned, span, pairs)
values (42, 'NaN', 'Infinity', 0, 1200, -128, 0, '', '"text"', 'true', '', 0::bit(11), '', '24:00', 'infinity',
    'infinity', '0', ''),
       (43, 1e20, '-Infinity', 1.28, 0.000, 255, -1234567.89, ' ', '[ ]', '1.50', '\x00ff', 256::bit(11), '0',
           '00:00', '-infinity', '-infinity', '-1 mon -1.000001 s', 'a=>NULL');
insert into scalars (id, docb, fixed, loose, day, clock, zoned_clock, stamp, zoned, zoned3)
values (44, null, 'NaN', 'NaN', '0001-01-01', '10:00', '10:00:00+00', '0001-01-01', '2020-01-01',
    '2020-01-01 10:00:00.5'),
       (45, null, null, 123456789012345678901234567890123456789012345678901234567890.123, '9999-12-31', '10:00:00.12',
           '01:02:03.5-08', '9999-12-31 23:59:59', '9999-12-31 23:59:59', '1969-12-31 23:59:59.999');
update scalars set whole = whole / 2, words = null, fixed = -fixed where id % 5 = 0;
delete from scalars where id % 7 = 0;

insert into arrays
select n, array[true, null, n > 2], array[n, -n], array[n, null], array[n * 1e12], array[n], array[r], array[r, 1e100],
       array[r * 100, null], array[1.50, n], array['a"b', 'NULL', null, '', 'x,y'], array['é'], array['a'],
       array['{"a":  1}'::json], array['[1]'::jsonb, null], array[md5(n::text)::uuid], array['\x01ff'::bytea],
       array[at::date], array[at::time(3)], array['10:00:01+02'::timetz], array[at], array[at], array[at],
       array['::1'::inet], array['10.1.0.0/16'::cidr], array['08:00:2b:01:02:03'::macaddr], array[int4range(1, n + 1)],
       array[daterange(at::date, null)], array['ok', 'sad']::mood[], array['Ab'], array['a.b'::ltree], array['w'],
       array[interval '1 day'], array[point(1, 2)], array[1]
from (select n, random() as r, '1990-01-01'::timestamp + random() * interval '9000 days' as at
    from generate_series(1, 5) n) seeds;
insert into arrays (id, wholes, words) values (6, '{}', '{}');
update arrays set wholes = wholes || 9 where id = 1;

insert into defaults (required, made, seen, guid) values ('a', '2020-01-01', '2020-01-01', md5('')::uuid);
insert into defaults (required, made, seen, guid, note, minus, ratio, born)
values ('b', '2020-01-01', null, null, null, null, null, null);

insert into "Sales-EU"."Order Lines" values ('first', 1, 10), ('second', 2, 10);
update "Sales-EU"."Order Lines" set "Line No" = 3, note = 'moved' where "Line No" = 1;
delete from "Sales-EU"."Order Lines" where "Line No" = 2;
truncate "Sales-EU"."Order Lines";

insert into keyless values (1, 'a');
update keyless set a = 2;
delete from keyless;

insert into large
select n, 1, 'title', 'note', long, long::bytea, to_jsonb(long), array[long], array(select generate_series(1, 3000))
from generate_series(1, 2) n, repeat('0123456789', 1000) long;
update large set count = 2 where id = 1;
update large set id = 3 where id = 2;
delete from large where id = 1;
