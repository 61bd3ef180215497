"""Running a network on a few rows, to learn about it and to refuse a faulty one."""
