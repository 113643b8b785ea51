"""Web pages and books, which selectolax parses as a browser does."""
