"""Reading and writing of table files: delimited text, workbooks and Parquet."""
