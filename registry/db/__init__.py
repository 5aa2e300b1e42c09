"""The database: its connections, tables and schema."""
