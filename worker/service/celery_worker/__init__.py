"""`haloq worker` as a Celery worker: its bootsteps, its tasks and its pool."""
