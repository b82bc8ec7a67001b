-- Every built-in type that Debezium supports, and some that it leaves out.
create extension citext;
create extension hstore;
create extension ltree;
create type mood as enum ('sad', 'ok', 'it''s fine');
create type pair as (a int, b text);
create domain price as numeric(8, 3);
create domain word as varchar(12);

create table scalars (
    id int primary key,
    flag boolean, small smallint, whole integer, big bigint, object oid, single real, double float8,
    fixed numeric(12, 2), round numeric(9), loose numeric, cash money,
    words text, short varchar(9), padded char(5), letter "char",
    doc json, docb jsonb, page xml, guid uuid, bytes bytea,
    one_bit bit(1), bits bit(11), some_bits varbit(20), any_bits varbit,
    day date, clock time, clock0 time(0), clock3 time(3), zoned_clock timetz,
    stamp timestamp, stamp0 timestamp(0), stamp3 timestamp(3), stamp4 timestamp(4),
    zoned timestamptz, zoned0 timestamptz(0), zoned3 timestamptz(3), span interval,
    address inet, network cidr, mac macaddr, mac8 macaddr8,
    ints int4range, bigs int8range, nums numrange, stamps tsrange, zoneds tstzrange, days daterange,
    spot point, terms tsvector, feeling mood, cost price, term word,
    blind citext, pairs hstore, path ltree,
    couple pair, place pg_lsn, area box, many_ints int4multirange
);

create table arrays (
    id int primary key,
    flags boolean[], smalls smallint[], wholes integer[], bigs bigint[], objects oid[], singles real[],
        doubles float8[],
    fixeds numeric(12, 2)[], looses numeric[], words text[], shorts varchar(9)[], paddeds char(3)[],
    docs json[], docbs jsonb[], guids uuid[], blobs bytea[],
    days date[], clocks time[], zoned_clocks timetz[], stamps timestamp[], stamps3 timestamp(3)[], zoneds timestamptz[],
    addresses inet[], networks cidr[], macs macaddr[], ranges int4range[], periods daterange[],
    feelings mood[], blinds citext[], paths ltree[], terms word[],
    spans interval[], spots point[], moneys money[]
);

create table defaults (
    id bigserial primary key,
    serial_no serial,
    counted int generated always as identity,
    quantity int not null default 7,
    minus int default -3,
    note text default 'none',
    blank varchar(5) not null default '',
    paid boolean not null default false,
    total numeric(10, 2) not null default 1.5,
    ratio float8 default 0.25,
    made timestamptz not null default now(),
    seen timestamp default current_timestamp,
    born date default '2020-02-03',
    guid uuid default gen_random_uuid(),
    doc jsonb not null default '{}',
    feeling mood not null default 'ok',
    tags text[] default '{}',
    required text not null
);

create schema "Sales-EU";
create table "Sales-EU"."Order Lines" (note text, "Line No" int, "order" bigint, primary key ("order", "Line No"));
create table keyless (a int, b text);

-- It keeps its own replica identity, so PostgreSQL sends neither old rows nor unchanged large values.
create table large (
    id int primary key, count int not null, title text not null, note text,
    body text, bytes bytea, doc jsonb, words text[], wholes int[]
);
alter table large
    alter body set storage external, alter bytes set storage external, alter doc set storage external,
    alter words set storage external, alter wholes set storage external;

alter table scalars replica identity full;
alter table arrays replica identity full;
alter table defaults replica identity full;
alter table "Sales-EU"."Order Lines" replica identity full;
alter table keyless replica identity full;
