"""What faults cost under each recovery strategy."""
