-- Written while no daemon runs. Each paragraph is a transaction.
insert into sales.orders values (5001, 'usmf', 'open', 15, '4111', 'Größe "XL"'),
    (5002, 'demf', 'open', 15, '5500', null);
update sales.orders set status = 'paid' where id in (11, 5001);
update sales.orders set company = 'demf' where id = 2;
delete from sales.orders where id = 4;

insert into sales.returns values (1, 'before its activation');
select rowcast.activate('sales.returns', 'erp');
insert into sales.returns values (2, 'after its activation');

insert into sales.visits values (1, 'before its deactivation');
update sales.visits set page = 'home';
select rowcast.deactivate('sales.visits', 'erp');
insert into sales.visits values (2, 'after its deactivation');

alter table sales.orders add remark text;
select rowcast.set_entity('Sales.Order', excluded_columns => '{card_number,remark}');
insert into sales.orders values (5003, 'usmf', 'open', 1, '3400', null, 'a hidden note');

select rowcast.set_context(correlation_id => 'checkout-81', acting_user => 'clerk-7');
insert into sales.customers values (4, 'Di', 'Oslo');
select rowcast.raise('Sales.Deal.Closed', '{"amount": 4, "by": "Di"}', 'unread', parameters => '{"channel": "web"}');
select rowcast.raise('Sales.Deal.Closed', '{"cents": 400}', 'unread-v2', version => 'v2');
select rowcast.raise('Sales.Period.Ended', '{"period": "2026-12-31"}', legal_entity => 'usmf');

insert into sales.returns values (3, 'before suppress');
select rowcast.suppress();
insert into sales.returns values (4, 'after suppress');

alter table sales.returns add refund numeric;
insert into sales.returns values (5, 'with a new column', 9.90);
truncate sales.returns;
