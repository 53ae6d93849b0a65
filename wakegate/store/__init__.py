"""All SQL on wakegate's own tables: one file a table, functions named by intent."""
