"""`ffscil bench`: one pinned workload, through a plain path and through the tuned one."""
