merge into revenue using staged_revenue as staged on revenue.day = staged.day
when matched then update set total = staged.total
when not matched then insert (day, total) values (staged.day, staged.total)
