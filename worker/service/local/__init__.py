"""`haloq run`: a whole batch on a private Redis and one worker."""
