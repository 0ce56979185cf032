"""The store. Queries are plain functions of a connection, in the SQL that SQLite and PostgreSQL share."""
