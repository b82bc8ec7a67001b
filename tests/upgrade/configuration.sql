-- Every kind of configuration, in the last release's SQL. The endpoints that lead to servers exist already.
select rowcast.set_source('the-shop');
select rowcast.add_endpoint('kept', 'history:', '{"retention": "30 days"}');
select rowcast.add_endpoint('void', 'noop:', '{"format": "dynamics", "prefix": "shop."}');

select rowcast.set_setting('retry_count', 0);
select rowcast.set_setting('storage_budget', '2 GB');
select rowcast.set_setting('retry_count', 5, 'unbound');
select rowcast.set_setting('retry_wait', '1 hour', 'unbound');

select rowcast.set_entity('sales.orders', name => 'Sales.Order', category => 'Selling',
    legal_entity_column => 'company',
                          excluded_columns => '{card_number}');
select rowcast.set_entity('sales.customers', numbers_as_strings => true);
select rowcast.set_entity('sales.visits', old_row => 'key');
select rowcast.define_version('sales.customers', 'v7', '{"customerId": "id", "town": "city"}');

select rowcast.define_event('Sales.Deal.Closed', '{"amount": "numeric", "by": {"type": "text", "required": false}}',
                            description => 'A deal was closed');
select rowcast.define_event('Sales.Deal.Closed', '{"cents": "bigint"}', version => 'v2');
select rowcast.define_event('Sales.Period.Ended', '{"period": "date"}', company_specific => true);
select rowcast.define_event('Partner.Parcel.Shipped', '{"parcel": "integer"}');

select rowcast.activate('Sales.Order', 'erp');
select rowcast.activate('Sales.Order', 'hook', '{updated}', matching => '{"status": "paid", "amount": {"gte": 10}}',
    watch => '{status}');
select rowcast.activate('Sales.Order', 'crm', '{created}', legal_entity => 'demf',
    matching => '{"amount": {"lt": 20}}');
select rowcast.activate('sales.customers', 'crm', version => 'v7');
select rowcast.activate('sales.customers', 'kept');
select rowcast.activate('sales.customers', 'hook', '{created}');
select rowcast.activate('sales.customers', 'unbound', '{created}');
select rowcast.activate('sales.visits', 'erp');
select rowcast.activate('sales.visits', 'void');
select rowcast.deactivate('sales.visits', 'void', '{deleted}');
select rowcast.activate('sales.stock', 'mirror');
select rowcast.activate('Sales.Deal', 'erp');
select rowcast.activate('Sales.Deal', 'kept');
select rowcast.activate('Sales.Deal', 'crm', version => 'v2');
select rowcast.activate('Sales.Period', 'erp', legal_entity => 'usmf');
select rowcast.activate('rowcast.audit', 'erp', '{set_entity,suppress}');

select rowcast.set_limit(100, '1 hour', 'Sales.Order', 'erp');
select rowcast.set_limit(400, '1 hour', endpoint => 'mirror');
select rowcast.set_limit(2, '1 day', 'sales.customers', mode => 'warn');
select rowcast.remove_limit('5 minutes');

select rowcast.subscribe('Sales.Deal.Closed', 'sales.check_credit', phase => 10);
select rowcast.subscribe('Sales.Deal.Closed', 'sales.screen', phase => 20, on_error => 'skip');
select rowcast.subscribe('Sales.Deal.Closed', 'sales.bill', phase => 100);
select rowcast.subscribe('Sales.Deal.Closed', 'sales.notify', phase => 110);
select rowcast.subscribe('sales.customers.created', 'sales.track', phase => 100);
select rowcast.subscribe('Partner.Parcel.Shipped', 'sales.track', phase => 100);

select rowcast.grant_privilege('shop_app', unnest('{raise,suppress}'::text[]));
select rowcast.grant_privilege('watcher', unnest('{monitor,view_catalog,view_security}'::text[]));
select rowcast.grant_privilege('operator', unnest('{activate,manage_endpoints,manage_security}'::text[]));
select rowcast.grant_privilege('team', 'subscribe');
select rowcast.assign_event('Sales.Order', 'team', legal_entities => '{usmf}');
