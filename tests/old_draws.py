"""Imported in a run's processes, this makes the router draw the tasks that commit 5afcf91 drew."""

from verl_plugins.routing import router

router.new_tasks_first = lambda sizes, worth: worth
