"""Files that name their columns: CSV, workbooks, Parquet and Arrow."""
