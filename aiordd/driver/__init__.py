"""The async shell round the scheduler: jobs, task attempts and connections to workers."""
