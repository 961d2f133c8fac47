def task_instance_mutation_hook(task_instance):
    if task_instance.task_id == "moved_to_a_full_pool":
        task_instance.pool = "no_slots"
