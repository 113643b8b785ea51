"""PDFs. PDFium gives their characters, fields and drawings, and these are put in reading order."""
