"""The memory plan and its watch, the expert cache, and pages of sequence state."""
