"""What a job records: its result, its notices and progress, and the spans of a trace."""
