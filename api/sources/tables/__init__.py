"""Tables of rows: CSV and TSV, XLSX and Parquet."""
