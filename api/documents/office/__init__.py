"""Office files. anydoc reads them, once what it would lose has been rewritten as text or put in a note."""
