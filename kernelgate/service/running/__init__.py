"""The service that is left running: its schedules, its queue of runs, and what it watches."""
