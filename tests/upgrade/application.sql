-- The application's own roles, tables and functions.
create role app;
create role team;
create role shop_app;
create role watcher;
create role operator;

create schema sales authorization app;
set role app;
create table sales.orders (id int primary key, company text, status text, amount numeric, card_number text, note text);
create table sales.customers (id bigint primary key, name text, city text, fax text);
create table sales.returns (id int primary key, reason text);
create table sales.visits (id int primary key, page text);
create table sales.stock (id int primary key, sku text);
insert into sales.stock select n, 'sku-' || n from generate_series(1, 1000) n;
grant usage on schema sales to public;
grant select on sales.orders to team;
grant select on all tables in schema sales to operator;

create table sales.handled (handler text, control_number bigint, event text, key text);
create table sales.outages (handler text);
insert into sales.outages values ('notify'), ('screen');

create function sales.handle(name text, event jsonb) returns text language plpgsql security definer as $$
begin
    insert into sales.handled
        values (name, (event ->> 'control_number')::bigint, event ->> 'event',
                coalesce(event ->> 'key', event ->> 'data'));
    return case when name in (select handler from sales.outages) and event ->> 'key' = 'unlucky'
        then 'error' else 'success' end;
end $$;

create function sales.check_credit(event jsonb) returns text
return case when (event #>> '{data,amount}')::numeric > 1000 then 'error' else 'success' end;
create function sales.screen(event jsonb) returns text return sales.handle('screen', event);
create function sales.bill(event jsonb) returns text return sales.handle('bill', event);
create function sales.notify(event jsonb) returns text return sales.handle('notify', event);
create function sales.track(event jsonb) returns text return sales.handle('track', event);
