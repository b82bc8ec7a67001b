-- Views over the shop in each form that can be followed. Each has the key `id`.
create schema forms;

create view forms.outer_joins_and_groups as
select o.id, count(l.id) as lines, sum(l.qty) as qty, max(p.name) as product
from sales.orders o left join sales.lines l on l.order_id = o.id left join sales.products p on p.id = l.product_id
group by o.id;

create view forms.grouped_subquery as
select o.id, s.qty
from sales.orders o
    left join (select order_id, sum(qty) as qty from sales.lines group by order_id) s on s.order_id = o.id;

create view forms.lateral_limit as
select o.id, last.name
from sales.orders o
left join lateral (
    select p.name from sales.lines l join sales.products p on p.id = l.product_id
    where l.order_id = o.id order by l.id desc limit 1) last on true;

create view forms.over_a_view as select id, customer, lines -> 0 as first from sales.order_docs where company = 'us';

create view forms.with_query as
with sums as (select order_id as id, sum(qty) as qty from sales.lines group by 1)
select id, status, qty from sales.orders join sums using (id);

create view forms.two_ways as
select o.id, buyer.name as buyer, payer.name as payer
from sales.orders o
join sales.customers buyer on buyer.id = o.customer_id
left join sales.customers payer on payer.id = o.payer_id;

create view forms.either_way as
select c.id, (select sum(total) from sales.orders o where c.id in (o.customer_id, o.payer_id)) as total
from sales.customers c;

create view forms.self_reference as
select k.id, parent.name as parent,
       array(select name from sales.categories child where child.parent_id = k.id order by child.id) as children
from sales.categories k left join sales.categories parent on parent.id = k.parent_id;

create view forms.many_to_many as
select p.id, array(
    select c.name from sales.customers c
    where c.id in (select o.customer_id from sales.orders o join sales.lines l on l.order_id = o.id
    where l.product_id = p.id)
    order by c.id) as buyers
from sales.products p;

create view forms.exists_and_not as
select o.id, array(
    select p.name from sales.products p
    where exists (select from sales.lines l where l.product_id = p.id and l.order_id = o.id) order by p.id) as products
from sales.orders o
where not exists (select from sales.lines l where l.order_id = o.id and qty > 22);

create view forms.whole_rows as
select o.id, (select jsonb_agg(to_jsonb(l) order by l.id) from sales.lines l where l.order_id = o.id) as lines,
    c as buyer
from sales.orders o join sales.customers c on c.id = o.customer_id;

create view forms.arrays as
select o.id,
       array(select name from sales.products p where p.id = any (o.product_ids) order by p.id) as by_any,
       array(select name from unnest(o.product_ids) u join sales.products p on p.id = u order by p.id) as by_unnest
from sales.orders o;

create view forms.in_an_array as
select p.id, (select count(*) from sales.orders o where p.id = any (o.product_ids)) as wishes from sales.products p;

create view forms.unions as
select c.id, count(*) as orders, min(p.name) as product
from sales.customers c
join (select customer_id, id from sales.orders union all select payer_id, id from sales.orders) u
    on u.customer_id = c.id
left join sales.lines l on l.order_id = u.id
left join sales.products p on p.id = l.product_id
group by c.id;

create view forms.root_on_the_nullable_side as
select o.id, string_agg(p.name, ',' order by l.id) as products
from sales.products p
left join sales.lines l on l.product_id = p.id
left join sales.orders o on o.id = l.order_id
join sales.customers c on c.id = o.customer_id
group by o.id;

create view forms.distinct_on_and_window as
select distinct on (l.order_id) l.order_id as id, l.qty, count(*) over (partition by l.order_id) as lines
from sales.lines l order by l.order_id, l.id;

create view forms.cast_to_text as
select o.id, c.name as "a ""name"": {x}" from sales.orders o join sales.customers c on c.id::text = o.payer_id::text;

create view forms.latest_row as
select o.id, l.qty
from sales.orders o
left join (select *, row_number() over (partition by order_id order by id desc) from sales.lines offset 0) l
    on l.order_id = o.id::bigint and row_number = 1;

create view forms.in_under_or as
select id from sales.orders where status = 'paid' or customer_id in (select id from sales.customers where name ~ 'a');
