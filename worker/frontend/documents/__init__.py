"""Questions about a document: one prefill for all of them, and parts if it is too long."""
