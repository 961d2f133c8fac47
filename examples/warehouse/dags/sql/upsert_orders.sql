insert into orders (id, day, total)
select id, day, total from staged_orders
on conflict (id) do update set day = excluded.day, total = excluded.total, loaded_at = now()
