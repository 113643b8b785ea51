"""What fits in memory: planned before anything is allocated, and watched afterwards."""
