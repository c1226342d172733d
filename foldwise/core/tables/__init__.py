"""The one way that tables are read and written."""

from foldwise.core.tables.copy import copy_table
from foldwise.core.tables.read import load_table, read_table
from foldwise.core.tables.times import parse_times
from foldwise.core.tables.write import write_table

__all__ = ["copy_table", "load_table", "parse_times", "read_table", "write_table"]
