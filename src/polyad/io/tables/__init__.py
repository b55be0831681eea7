"""Readers of tables in delimited text files and workbooks."""
